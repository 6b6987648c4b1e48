"""The golden checkpoints, and what is written today, against a second reader."""

import jax
import ml_dtypes
import numpy as np
import pytest

import shardkeep as sk
from tests.support import golden
from tests.support.oracle import abstract, assert_same, noise, sharded, weights
from tests.support.paths import DATA
from tests.support.spec_reader import PATCH, PLANES, RAW, WINDOW, codecs_of, read_by_the_spec

pytestmark = pytest.mark.engine


RUNS = sorted((DATA / "golden").glob("v*"))


@pytest.mark.parametrize("run", RUNS, ids=lambda run: run.name)
def test_every_golden_checkpoint_opens(run):
    sk.verify(run / "0")
    assert_same(sk.load(run / "0"), golden.plain())
    assert_same(sk.describe(run / "0").metadata, golden.METADATA)
    assert sk.Checkpointer(run).metrics(0) == golden.METRICS
    typed = sk.load(run / "0", select=["weak", "key"], sharding=sharded())
    assert typed["weak"].weak_type
    assert typed["key"] == jax.random.key(7)


@pytest.mark.parametrize("run", RUNS, ids=lambda run: run.name)
def test_the_spec_describes_every_golden_checkpoint(run):
    assert_same(read_by_the_spec(run / "0"), golden.plain())


@pytest.mark.parametrize(("step", "codecs"), [(1, {WINDOW, RAW}), (2, {WINDOW, RAW, PATCH})])
def test_golden_windows_and_patches_open(step, codecs):
    folder = DATA / "golden" / "v2" / str(step)
    assert set(codecs_of(folder)) == codecs
    assert_same(sk.load(folder), golden.trained(step))
    assert_same(read_by_the_spec(folder), golden.trained(step))


@pytest.mark.parametrize(
    ("dtype", "share"), [(ml_dtypes.bfloat16, 0.72), ("f2", 0.9), ("f4", 0.86), ("c8", 0.86)]
)
def test_floats_shrink_by_default_and_further_on_request(tmp_path, dtype, share):
    # Rows of the first are whole groups, and those of the second end within one.
    real = "f4" if dtype == "c8" else dtype
    tree = [weights(shape, real).view(dtype) for shape in [(1024, 1024), (601, 1004)]]
    tree[0][3, :4] = [np.nan, np.inf, -0.0, 1e4]
    fast = sk.save(tmp_path / "auto", tree)
    small = sk.save(tmp_path / "float", tree, compression="float")
    assert small.stored_bytes < fast.stored_bytes < share * fast.nbytes
    assert (set(codecs_of(tmp_path / "auto")), set(codecs_of(tmp_path / "float"))) == (
        {WINDOW},
        {PLANES},
    )
    assert_same(sk.load(tmp_path / "auto"), tree)
    assert_same(read_by_the_spec(tmp_path / "auto"), tree)
    like = [abstract(array, sharded([None, "x"], (2,))) for array in tree]
    assert_same(jax.device_get(sk.load(tmp_path / "auto", like)), tree)


def test_the_spec_describes_what_is_written_today(tmp_path):
    tree = {"w": weights((1208, 1501)), "many": [noise((3,), seed=i) for i in range(600)]}
    on_devices = tree | {"w": jax.device_put(tree["w"], sharded(["x"], (2,)))}
    sk.save(tmp_path / "a", on_devices, compression="float")
    sk.save(tmp_path / "b", on_devices, base=tmp_path / "a")
    assert_same(read_by_the_spec(tmp_path / "b"), tree)
