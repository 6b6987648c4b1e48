import pytest

from tests.local_steps.runs import Run


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path)
