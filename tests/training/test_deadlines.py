"""A load that another job keeps overtaking."""

import pytest

import shardkeep as sk
from tests.support import internals

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("call", ["restore_or", "load"])
def test_a_load_gives_up_if_every_step_goes_before_it_is_read(path, call):
    def overtaken(read, *arguments, **keywords):
        (step,) = path.glob("[0-9]*")
        step.rename(path / str(int(step.name) + 1))
        return read(*arguments, **keywords)

    sk.save(path / "1", 0)
    with (
        internals.OPEN.wrap(overtaken),
        pytest.raises(sk.NotFoundError, match="faster than they can be read"),
    ):
        getattr(sk.Checkpointer(path), call)(like=0)
