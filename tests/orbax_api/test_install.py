"""`install()` changes what `import` does, so each of these runs in a process of its own."""

import pytest

from tests.support import scripts

pytestmark = pytest.mark.processes


WITHOUT_ORBAX = """
class Absent:
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in ("orbax", "tensorstore"):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)

sys.meta_path.insert(0, Absent())
"""

EVERY_FORM = """
import importlib, importlib.util, pickle
import shardkeep.orbax as ours

ours.install()
ours.install()

import orbax.checkpoint
import orbax.checkpoint as ocp
import orbax.checkpoint.future as future
import orbax.checkpoint.experimental.v1 as experimental
import orbax.checkpoint.experimental.v1.training.preservation_policies as policies
import orbax.checkpoint.path.step
from orbax import checkpoint
from orbax.checkpoint import v1, utils, CheckpointManager
from orbax.checkpoint.checkpoint_managers import LatestN
from orbax.checkpoint.experimental import v1 as also_v1
from orbax.checkpoint.v1.options import CheckpointLayout

assert orbax.checkpoint is ocp is checkpoint is importlib.import_module("orbax.checkpoint") is ours
assert v1 is also_v1 is experimental is importlib.import_module("orbax.checkpoint.v1") is ours.v1
assert policies is ours.v1.training.preservation_policies
assert (future, utils, orbax.checkpoint.path.step) == (ours.future, ours.utils, ours.path.step)
assert (CheckpointManager, LatestN) == (ours.CheckpointManager, ours.checkpoint_managers.LatestN)
assert CheckpointLayout is ours.v1.options.CheckpointLayout
assert ours.__name__ == "shardkeep.orbax" and ours.args.__spec__.name == "shardkeep.orbax.args"
assert importlib.util.find_spec("orbax") and importlib.util.find_spec("orbax.checkpoint")
assert pickle.loads(pickle.dumps(ocp.SaveArgs(dtype="int8"))) == ours.SaveArgs(dtype="int8")

for statement, advice in [
    ("import orbax.checkpoint.experimental.emergency.checkpoint_manager", "shardkeep.Checkpointer"),
    ("from orbax.checkpoint.experimental import emergency", "shardkeep.Checkpointer"),
    ("from orbax.checkpoint._src.path import step", "public name"),
    ("from orbax.checkpoint import logging", "logger"),
    ("from orbax.checkpoint.args import ProtoSave", "JSON"),
    ("import orbax.checkpoint.experimental.v1.partial", "base="),
]:
    try:
        exec(statement)
    except ImportError as error:
        assert "is not covered" in str(error) and advice in str(error), (statement, error)
    else:
        raise AssertionError(statement)

ocp.PyTreeCheckpointer().save("ckpt", {"w": np.arange(3)})
assert v1.load("ckpt")["w"].tolist() == [0, 1, 2]
assert not [name for name in sys.modules if name.startswith(("tensorstore", "orbax.checkpoint._"))]
"""


def test_every_form_of_import_works_without_orbax(tmp_path):
    scripts.run(WITHOUT_ORBAX + EVERY_FORM, cwd=tmp_path)


def test_every_form_works_beside_orbax_and_other_orbax_packages_still_import(tmp_path):
    (tmp_path / "orbax/export").mkdir(parents=True)
    (tmp_path / "orbax/export/__init__.py").write_text("from orbax import checkpoint")
    nothing_is_patched = """
import importlib.util
import jax

finders = list(sys.meta_path)
import shardkeep.orbax
assert sys.meta_path == finders and not [name for name in sys.modules if name.startswith("orbax")]

# Making the module stands for importing it, which takes seconds.
real = importlib.util.module_from_spec(importlib.util.find_spec("orbax.checkpoint"))
assert "shardkeep" not in real.__file__.rpartition("site-packages")[2]
sys.modules["orbax.checkpoint"] = real
try:
    shardkeep.orbax.install()
except RuntimeError as error:
    assert "imported already" in str(error)
else:
    raise AssertionError("it was installed over Orbax")
assert sys.meta_path == finders and sys.modules.pop("orbax.checkpoint") is real
"""
    sibling = "import orbax.export\nassert orbax.export.checkpoint is ours"
    scripts.run(nothing_is_patched + EVERY_FORM + sibling, cwd=tmp_path)
