"""`install()` changes what `import` does, so each of these runs in a process of its own."""

import subprocess
import sys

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

# This leaves TensorStore, and the namespace package `orbax`.
HIDING_ORBAX = """
class Absent:
    def find_spec(self, name, path=None, target=None):
        if name == "orbax.checkpoint":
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


def test_other_orbax_packages_still_import(tmp_path):
    (tmp_path / "orbax/export").mkdir(parents=True)
    (tmp_path / "orbax/export/__init__.py").write_text("from orbax import checkpoint")
    sibling = "import orbax.export\nassert orbax.export.checkpoint is ours"
    scripts.run(HIDING_ORBAX + EVERY_FORM + sibling, cwd=tmp_path)


LAZY = """
import os, sys, logging
finders = list(sys.meta_path)
import shardkeep.orbax
assert sys.meta_path == finders
shardkeep.orbax.install(strict=True)
assert not {"jax", "jaxlib", "numpy", "orbax", "tensorstore"} & sys.modules.keys()

os.environ["JAX_ENABLE_X64"] = "1"
import jax.numpy as jnp
import orbax.checkpoint as ocp

assert ocp is not shardkeep.orbax and ocp.type_handlers.ArrayHandler
logging.getLogger("shardkeep").addHandler(logging.StreamHandler(sys.stdout))
logging.getLogger("shardkeep").setLevel(logging.INFO)
tree, path = {"w": jnp.array([0.1])}, os.path.abspath("ckpt")
ocp.PyTreeCheckpointer().save(path, tree)
restored = ocp.StandardCheckpointer().restore(path, tree)["w"]
assert restored.dtype == "float64" and restored.tolist() == [0.1]
"""


def test_it_imports_nothing_heavy_so_x64_can_be_set_afterwards(tmp_path):
    # The usual prelude of scripts imports NumPy.
    command = [sys.executable, "-c", LAZY]
    done = subprocess.run(
        command, cwd=tmp_path, env=scripts.ENVIRONMENT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["Saved", "Restored"]


MISFIT = """
import pytest, shardkeep.orbax
import orbax.checkpoint as ocp

save, version = ocp.Checkpointer.save, ocp.__version__
ocp.__version__ = "0.11.12"
with pytest.warns(RuntimeWarning, match="do not fit Orbax 0.11.12: the oldest .* is 0.11.13"):
    shardkeep.orbax.install()

ocp.__version__ = version
ocp.type_handlers.NumpyHandler.deserialize = lambda self, requests: None
with pytest.warns(RuntimeWarning, match="NumpyHandler.deserialize has other parameters"):
    shardkeep.orbax.install()
with pytest.raises(sk.UnsupportedError, match="do not fit"):
    shardkeep.orbax.install(strict=True)
assert ocp.Checkpointer.save is save
"""


def test_an_orbax_that_the_hooks_do_not_fit_is_left_alone():
    scripts.run(MISFIT)
