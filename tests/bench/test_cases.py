"""The built-in benchmarks, their check of loads, and `Metrics`, all in this process."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shardkeep as sk
from shardkeep import bench
from shardkeep.bench import _contenders, _results, _suite
from shardkeep.bench._check import Expected
from shardkeep.bench._checkpoint import ArraySpec, Checkpoint
from shardkeep.bench._run import Runner

SPEC = {
    "params/w": {"shape": [64, 128], "dtype": "bfloat16", "sharding": ["devices"], "count": 2},
    "bias": {"shape": [12], "values": "squared"},
    "step": {"shape": [], "dtype": "int32"},
}
NBYTES = 2 * 64 * 128 * 2 + 12 * 4 + 4
LOADS = {"cold load", "warm load", "reshard"}
MESH = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 4), ("x", "y"))


def run(folder, benchmark, checkpoint=None, **options):
    suite, (case,) = _suite.parse(
        {
            "name": "test",
            "folder": str(folder),
            "repeats": 1,
            "checkpoint": checkpoint or {"spec": SPEC},
            "benchmarks": [{"benchmark": benchmark, "options": options}],
        }
    )
    return Runner(suite, 7).run(0, case)


def put(value, *spec):
    return jax.device_put(value, jax.NamedSharding(MESH, jax.P(*spec)))


# The one that is left out would change Orbax for every later test.
@pytest.mark.parametrize(
    "contender", [name for name in _contenders.Name.__args__ if name != "shardkeep-under-orbax"]
)
def test_every_contender_saves_and_loads_and_shardkeep_reads_its_files(tmp_path, contender):
    outcome = run(tmp_path, "save_load", contender=contender, cross_load=True)
    expected = {"save", "stall", "save CPU", "size"} | LOADS
    if not contender.startswith("shardkeep"):
        expected |= {"cold load by Shardkeep", "warm load by Shardkeep"}
    assert outcome.figures.keys() == expected
    assert (outcome.leaves, outcome.nbytes) == (4, NBYTES)
    assert outcome.headline("stall").median <= outcome.headline("save").median
    assert outcome.headline("size").median > NBYTES / 2
    assert not list(tmp_path.glob("*/*"))


def test_jaxs_serializer_loads_from_its_files_and_not_from_its_own_cache(tmp_path):
    checkpoint = {"spec": {"w": {"shape": [1024, 1024], "sharding": ["devices"]}}}
    outcome = run(tmp_path, "save_load", checkpoint, contender="jax")
    for load in LOADS:
        assert outcome.figures[load]["read"].median > 0.99 * outcome.headline("size").median


def test_the_storage_limit_moves_as_many_bytes_as_the_tree_has(tmp_path):
    size = (9 << 20) + 4096
    checkpoint = {"spec": {"w": {"shape": [size // 4], "values": "zeros"}}}
    figures = run(tmp_path, "save_load", checkpoint, contender="storage").figures
    assert size <= figures["save"]["written"].median < size * 1.1
    assert size <= figures["cold load"]["read"].median < size * 1.1


def test_a_bare_copy_moves_as_many_bytes_as_the_tree_has(tmp_path):
    size = 40 << 20
    checkpoint = {"spec": {"w": {"shape": [size // 4], "values": "zeros"}}}
    outcome = run(tmp_path, "save_load", checkpoint, contender="copy")
    assert outcome.figures.keys() == {"save", "warm load", "reshard", "size"}
    assert size <= outcome.headline("size").median < size * 1.001
    assert size <= outcome.figures["save"]["written"].median < size * 1.1


def test_orbax_is_not_measured_once_our_engine_is_under_it(tmp_path, monkeypatch):
    monkeypatch.setattr(_contenders._OrbaxOnOurEngine, "is_installed", True)
    outcome = run(tmp_path, "save_load", contender="orbax")
    assert outcome.status == "skipped" and "isolate: true" in outcome.reason


def test_a_contender_that_is_not_installed_is_skipped(tmp_path, monkeypatch):
    _contenders._make.cache_clear()
    monkeypatch.setitem(sys.modules, "safetensors", None)
    outcome = run(tmp_path, "save_load", contender="safetensors")
    assert (outcome.status, outcome.reason) == ("skipped", "safetensors is not installed")


def test_reshard_loads_onto_the_other_mesh(tmp_path, monkeypatch):
    seen, load = [], sk.load
    monkeypatch.setattr(sk, "load", lambda path, like: seen.append(like) or load(path, like))
    mesh = {"mesh_axes": ["a", "b"], "ici_parallelism": {"a": 4, "b": 2}}
    outcome = run(tmp_path, "reshard", onto={"mesh": mesh, "sharding": [["a", "b"], None]})
    assert list(outcome.figures) == ["save", "load", "reshard"]
    assert seen[-1]["params"]["w"]["0"].sharding.spec == jax.P(("a", "b"), None)
    assert seen[-1]["bias"].sharding.is_fully_replicated
    with pytest.raises(sk.MismatchError, match="unknown mesh axis 'device'"):
        run(tmp_path, "reshard", onto={"sharding": ["device"]})


def test_an_incremental_save_writes_about_what_changed(tmp_path):
    checkpoint = {"spec": {"w": {"shape": [1024, 1024], "sharding": ["devices"]}}}
    outcome = run(tmp_path, "incremental", checkpoint, changed=0.125)
    full, part = (outcome.headline(f"{n} written").median for n in ("full", "incremental"))
    assert 0.05 < part / full < 0.2


def test_sparse_steps_write_patches_that_grow(tmp_path):
    checkpoint = {"spec": {"w": {"shape": [512, 1024], "sharding": ["devices"]}}}
    outcome = run(tmp_path, "sparse", checkpoint, changed=0.01, steps=3)
    full, first, mean = (outcome.headline(f"{n} written").median for n in ("full", "first", "mean"))
    assert 0.01 < first / full < 0.03
    assert 1.5 < mean / first < 2


@pytest.mark.parametrize("contender", ["shardkeep", "shardkeep-as-orbax", "orbax", "orbax-raw"])
def test_training_goes_on_through_a_background_save(tmp_path, contender):
    outcome = run(tmp_path, "background", contender=contender, steps=1)
    assert outcome.headline("training lost").median < outcome.headline("save with training").median


@pytest.mark.parametrize("contender", ["shardkeep", "orbax"])
def test_a_step_goes_through_the_tier_service_and_leaves_nothing(tmp_path, contender):
    (tmp_path / "fast").mkdir()
    outcome = run(tmp_path, "tiers", contender=contender, fast=str(tmp_path / "fast"))
    through = ["resolve", "save", "finalize", "until durable", "restore"]
    assert list(outcome.figures) == [*through, "direct save", "direct restore"]
    assert not list(tmp_path.glob("*/*"))


@pytest.mark.parametrize(
    "benchmark", ["save_load", "reshard", "incremental", "sparse", "background"]
)
def test_a_wrong_load_fails_the_case(tmp_path, monkeypatch, benchmark):
    load = sk.load
    monkeypatch.setattr(sk, "load", lambda *args: jax.tree.map(jnp.negative, load(*args)))
    with pytest.raises(sk.MismatchError, match="bias has other values"):
        run(tmp_path, benchmark)


def test_a_real_checkpoint_is_sharded_as_the_suite_says(tmp_path):
    tree = {"w": np.ones((8, 24), "f4"), "b": np.ones(3, "f4"), "key": jax.random.key(0), "n": "x"}
    sk.save(tmp_path / "real", tree)
    outcome = run(tmp_path, "save_load", {"path": str(tmp_path / "real")})
    assert (outcome.leaves, outcome.nbytes) == (3, 4 * (8 * 24 + 3 + 2))
    for sharding, shard in [(None, (8, 3)), ({"^w$": ["x"]}, (4, 24))]:
        made = Checkpoint(path=str(tmp_path / "real"), sharding=sharding).make(MESH)
        assert made["w"].addressable_shards[0].data.shape == shard


def test_made_up_arrays_have_the_asked_spread_and_equal_replicas():
    array = ArraySpec((64, 256), sharding=["x"], scale=3).make("w", MESH)
    values = np.asarray(array)
    assert values.std() == pytest.approx(3, rel=0.05)
    assert not np.array_equal(values[:32], values[32:])
    assert all(np.array_equal(s.data, values[s.index]) for s in array.addressable_shards)
    with pytest.raises(sk.MismatchError, match=r"w: the sharding \['y'\] does not fit"):
        ArraySpec((6,), sharding=["y"]).make("w", MESH)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64", "int4", "bool"])
def test_the_check_sees_values_and_positions_but_not_shardings(dtype):
    value = np.random.default_rng(0).integers(0, 2, (8, 8)).astype(jnp.dtype(dtype))
    expected, like = Expected(put(value, "x")), put(value, None, "y")
    expected.check(like, like)
    flipped = value.copy()
    flipped[7, 7] = not value[7, 7]
    for wrong in (flipped, value.T.copy(), np.roll(value, 4, 0)):
        with pytest.raises(sk.MismatchError, match="other values"):
            expected.check(put(wrong, None, "y"), like)
    with pytest.raises(sk.MismatchError, match="another sharding"):
        expected.check(put(value, "y"), like)


def test_the_check_sees_one_bad_replica():
    like = put(np.ones(4, "f4"))
    copies = [jax.device_put(np.ones(4, "f4") + (d.id == 5), d) for d in jax.devices()]
    with pytest.raises(sk.MismatchError, match="other values"):
        Expected(like).check(
            jax.make_array_from_single_device_arrays((4,), like.sharding, copies), like
        )


def test_measure_sees_a_passing_peak_and_bytes_also_around_an_inner_block(tmp_path):
    metrics = bench.Metrics()
    with metrics.measure("outer"):
        np.ones(128 << 20, np.uint8)
        with metrics.measure("inner"):
            (tmp_path / "file").write_bytes(os.urandom(1 << 20))
    outer, inner = metrics._figures["outer"], metrics._figures["inner"]
    assert outer["added_rss"].value > 100 << 20 > inner["added_rss"].value
    assert outer["peak_rss"].value > outer["added_rss"].value
    assert 2 << 20 > outer["written"].value >= inner["written"].value >= 1 << 20
    with pytest.raises(sk.MismatchError, match="unlike 'inner'"):
        metrics.record("inner", 1)
    with pytest.raises(sk.MismatchError, match="finite"):
        metrics.record("loss", float("nan"))


def test_processes_combine_before_repeats_do():
    def process(seconds, size):
        time = {"value": seconds, "unit": "s", "combine": "max"}
        return {"f": {"time": time, "read": {"value": size, "unit": "bytes", "combine": "sum"}}}

    repeats = [[process(a, 1), process(b, 2), {}] for a, b in [(1, 9), (5, 2), (3, 4)]]
    figure = _results.summarise(repeats)["f"]
    assert figure["time"] == _results.Quantity("s", 5, [9, 5, 4], [3, 4, None])
    assert figure["read"].median == 3


@pytest.mark.processes
def test_a_running_tier_service_is_used_and_left_without_steps(tmp_path):
    command = [sys.executable, "-m", "shardkeep", "serve", "--listen=127.0.0.1:0"]
    command += [f"--{name}={tmp_path / name}" for name in ("fast", "durable", "state")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as service:
        try:
            url = service.stdout.readline().split()[-1]
            assert run(tmp_path, "tiers", url=url).status == "ok"
            assert 'endpoint="finalize"' in sk.tiers.Client(url).metrics()
            assert all(step.state == "deleting" for step in sk.tiers.Client(url).steps())
        finally:
            service.kill()
