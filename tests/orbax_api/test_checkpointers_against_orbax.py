"""Random calls of checkpointers agree with Orbax, and each library reads the other's folders."""

import pytest

from tests.orbax_api import plays
from tests.orbax_api.trees import seeds

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", seeds(6))
def test_one_process(seed, tmp_path):
    plays.play(seed, tmp_path)
