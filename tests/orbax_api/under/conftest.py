"""Jobs that have the engine under the real Orbax.

The hooks stay for good, so they are put into the processes of a job. This process has plain Orbax,
which is the oracle.
"""

import pytest

from tests.orbax_api.under.common import install
from tests.support.jobs import Job


@pytest.fixture(scope="module")
def one():
    with Job(1, devices=4) as job:
        job.run(install)
        yield job


@pytest.fixture(scope="module")
def two():
    with Job(2) as job:
        job.run(install)
        yield job
