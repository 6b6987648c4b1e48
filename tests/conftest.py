import os

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=8")

import pytest

pytest.register_assert_rewrite("oracle")


@pytest.fixture
def path(tmp_path):
    """Where no checkpoint is yet."""
    return tmp_path / "ckpt"


@pytest.fixture(scope="module")
def job():
    """Four processes with two devices each, shared by the tests of a module."""
    from jobs import Job

    with Job(4) as job:
        yield job
