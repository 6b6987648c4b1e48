"""`Average`, against means that NumPy takes in float64."""

import json
import subprocess
import sys

import jax
import numpy as np
import pytest

import shardkeep as sk
import shardkeep.orbax as ocp
from shardkeep import MapRule, WeightMap
from tests.support import scripts
from tests.support.computed import (
    BF16,
    assert_within_ulp,
    lora,
    quantised,
    rounded,
    wide,
    write_adapter,
    write_model,
)
from tests.support.jobs import Job, spread
from tests.support.oracle import (
    abstract,
    assert_bits,
    assert_same,
    flip,
    largest_pack,
    noise,
    sharded,
    weights,
)


def save_steps(folder, arrays):
    paths = [folder / str(step) for step in range(len(arrays))]
    for step, (path, array) in enumerate(zip(paths, arrays, strict=True)):
        sk.save(path, {"params": {"w": array}, "step": step})
    return paths


def mean(arrays, factors=None):
    return np.average([wide(array) for array in arrays], axis=0, weights=factors)


def command(*words, code=0):
    words = [sys.executable, "-m", "shardkeep", *map(str, words)]
    done = subprocess.run(words, capture_output=True, text=True, env=scripts.ENVIRONMENT)
    assert done.returncode == code, done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("stored", [BF16, np.float16, np.float32])
@pytest.mark.parametrize("wanted", [None, BF16, np.float16, np.float32])
def test_a_mean_is_rounded_once_to_the_dtype_that_is_wanted(tmp_path, stored, wanted):
    arrays = [weights((67, 131), stored, seed) for seed in range(3)]
    # These sum to a power of two, so the reference is exact.
    source = sk.Average(save_steps(tmp_path, arrays), weights=[1, 5, 2])
    loaded = sk.load(source, at="params/w", dtype=wanted)
    assert_bits(loaded, rounded(mean(arrays, [1, 5, 2]), wanted or stored))


@pytest.mark.parametrize("dtype", [BF16, np.float16])
def test_every_number_is_the_mean_of_itself(tmp_path, dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        tree = {"finite": every[np.isfinite(every)], "others": every[~np.isfinite(every)]}
    sk.save(tmp_path / "a", tree)
    loaded = sk.load(sk.Average([tmp_path / "a"] * 3))
    assert_bits(loaded["finite"], tree["finite"])
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(wide(loaded["others"]), wide(tree["others"]))


def test_leaves_that_are_no_floats_come_from_the_last_source(tmp_path):
    def state(n):
        return {"w": np.float32([n]), "i": np.arange(3) + n, "step": n, "lr": n / 4, "s": str(n)}

    for n in (1, 2):
        sk.save(tmp_path / str(n), state(n) | {"empty": np.ones((0, 2)), "x": np.float32(n)})
    source = sk.Average([tmp_path / "1", tmp_path / "2"])
    means = {"w": np.float32([1.5]), "lr": 0.375, "empty": np.ones((0, 2)), "x": np.float32(1.5)}
    assert_same(sk.load(source), state(2) | means)
    assert sk.describe(source).leaves == sk.describe(tmp_path / "2").leaves


def test_float16_and_bfloat16_have_their_mean_in_float32(tmp_path):
    arrays = [np.array([1e6, 1], BF16), np.float16([1, 1.001])]
    loaded = sk.load(sk.Average(save_steps(tmp_path, arrays)), at="params/w")
    assert_bits(loaded, rounded(mean(arrays), np.float32))


def test_progress_counts_the_mean_and_not_its_sources(tmp_path, capsys):
    paths = save_steps(tmp_path, [np.ones(1 << 18, np.float32)] * 3)
    sk.load(sk.Average(paths), progress=True)
    assert "1.0/1.0 MiB" in capsys.readouterr().err


def test_a_source_without_weight_adds_not_even_a_nan(tmp_path):
    paths = save_steps(tmp_path, [np.float32([np.nan]), np.float32([3])])
    assert_bits(sk.load(sk.Average(paths, [0, 2]), at="params/w"), np.float32([3]))


@pytest.mark.parametrize("limit", [None, 4 << 20])
def test_sources_of_any_format_and_layout_go_onto_any_mesh(tmp_path, limit):
    arrays = [weights((1032, 704), seed=seed) for seed in range(4)]
    sk.save(tmp_path / "0", {"w": jax.device_put(arrays[0], sharded((None, "x")))})
    sk.convert({"w": arrays[1]}, tmp_path / "1", to="orbax")
    write_model(tmp_path / "2", {"w": arrays[2]})
    np.savez(tmp_path / "3.npz", w=arrays[3])
    source = sk.Average(sorted(tmp_path.iterdir()), weights=[0.1, 0.2, 0.3, 0.7])
    like = {"w": abstract(arrays[0], sharded(("y", "x"), (2, 4)))}
    loaded = sk.load(source, like, memory_limit=limit)["w"]
    assert loaded.sharding == like["w"].sharding
    assert_within_ulp(loaded, mean(arrays, [0.1, 0.2, 0.3, 0.7]), np.float32)


def test_a_mapping_applies_to_the_mean_in_every_call(tmp_path):
    arrays = [weights((2, 40, 24), BF16, seed) for seed in range(2)]
    for step, array in enumerate(arrays):
        sk.save(tmp_path / str(step), {"params": {"w0": array[0], "w1": array[1]}})
    source = sk.Average([tmp_path / "0", tmp_path / "1"])
    rule = MapRule("w{l}", "k", "l o i -> l i o", scale=3.0)
    options = {"at": "params", "mapping": WeightMap([rule])}
    exact = mean(arrays).swapaxes(1, 2) * 3
    assert_bits(sk.load(source, **options)["k"], rounded(exact, BF16))
    opened = sk.open(source, **options)["k"]
    assert_bits(opened[1, 3:9, ::5], rounded(exact, BF16)[1, 3:9, ::5])
    assert_bits(np.asarray(opened, np.float32), rounded(exact, np.float32))
    for to in "shardkeep", "orbax", "safetensors":
        sk.convert(source, tmp_path / to, to=to, dtype=np.float32, **options)
        assert_bits(sk.load(tmp_path / to)["k"], rounded(exact, np.float32))


@pytest.mark.posed
def test_a_mean_is_padded_and_broadcast_like_any_array(tmp_path):
    arrays = [weights((300, 1000), seed=seed) for seed in range(2)]
    source = sk.Average(save_steps(tmp_path, arrays))
    padded = np.pad(rounded(mean(arrays), np.float32), [(0, 20), (0, 0)])
    like = abstract(padded, sharded(("x",), (4, 2)))
    options = {"resize": True, "broadcast": True, "memory_limit": 1 << 20}
    assert_bits(sk.load(source, like, at="params/w", **options), padded)


def test_compressed_chunks_are_transposed_in_little_memory(tmp_path):
    arrays = [weights((1200, 1500), BF16, seed) for seed in range(2)]
    for step, array in enumerate(arrays):
        sk.convert({"w": array}, tmp_path / str(step), to="orbax")
    source = sk.Average([tmp_path / "0", tmp_path / "1"])
    mapping = WeightMap([MapRule("w", "k", "o i -> i o")])
    out = tmp_path / "out.safetensors"
    sk.convert(source, out, mapping=mapping, dtype=np.float32, memory_limit=8 << 20)
    assert_bits(sk.load(out)["k"], rounded(mean(arrays).T, np.float32))


def test_a_mean_has_no_steps_metrics_and_may_replace_its_source(tmp_path):
    with sk.Checkpointer(tmp_path) as checkpointer:
        for step in (1, 2):
            checkpointer.save(step, np.float32([step]), metrics={"loss": step})
        checkpointer.add_metrics(2, {"score": 1})
    source = sk.Average([tmp_path / "1", tmp_path / "2"])
    assert sk.describe(source).metrics == {}
    sk.convert(source, tmp_path / "2", overwrite=True)
    assert_bits(sk.load(tmp_path / "2"), np.float32([1.5]))


@pytest.fixture
def nested(tmp_path):
    """A quantised base, an adapter and a plain model, and the mean of their merge and the last."""
    weight, scale, base = quantised((40, 24), (1, 24))
    write_model(tmp_path / "base", {"q.weight": weight, "q.weight_scale": scale})
    tensors, update = lora("q", 40, 24)
    write_adapter(tmp_path / "lora, tuned", tensors)
    other = weights((40, 24))
    write_model(tmp_path / "other", {"q.weight": other})
    return mean([base + 1.5 * update, other], [1, 3])


def test_nothing_is_rounded_between_nested_sources(tmp_path, nested):
    merged = sk.Merged(tmp_path / "base", tmp_path / "lora, tuned")
    source = sk.Average([sk.Average([merged, merged], [1, 2]), tmp_path / "other"], [1, 3])
    assert_within_ulp(sk.load(source)["q.weight"], nested, np.float32)


@pytest.mark.processes
def test_the_command_spells_means_and_merges(tmp_path, nested, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe = 'average(merged(base, "lora, tuned"), 3*other)'
    command("convert", recipe, "out")
    assert_within_ulp(sk.load("out")["q.weight"], nested, np.float32)
    assert "float32[40, 24]" in command("show", recipe)
    assert json.loads(command("diff", recipe, "out", "--json"))["equal"]
    assert "values" in command("diff", "out", "average(out, other)", code=1)
    command("convert", "base", "wide", "--dtype", "float32")
    command("diff", "base", "wide")
    assert "Use `convert`" in command("cp", recipe, "copy", code=6)
    assert "closing parenthesis" in command("show", "average(out, other", code=6)
    assert "16 deep" in command("show", "average(" * 99 + "out" + ")" * 99, code=6)


def test_every_difference_between_the_sources_is_named(tmp_path):
    w = weights((4, 2))
    sk.save(tmp_path / "a", {"shape": w, "first": w, "kind": np.arange(3), "same": w})
    sk.save(tmp_path / "b", {"shape": w.T, "last": w, "kind": np.ones(3), "same": w})
    with pytest.raises(sk.MismatchError) as caught:
        sk.load(sk.Average([tmp_path / "a", tmp_path / "b"]))
    named = [line.split()[0] for line in str(caught.value).splitlines()[1:]]
    assert sorted(named) == ["first", "kind", "last", "shape"]


@pytest.fixture
def retuned(tmp_path):
    """Two steps whose optimisers differ, and the mean of their parameters."""
    arrays = [weights((4, 2), seed=seed) for seed in range(2)]
    moments = {"mu": np.ones((4, 2), np.uint8), "mu_absmax": np.ones(4), "nu": np.ones(4)}
    sk.save(tmp_path / "a", {"params": {"w": arrays[0]}, "params_ema": arrays[0], "opt": moments})
    sk.save(tmp_path / "b", {"params": {"w": arrays[1]}, "opt": {"params": arrays[1], "nu": 0.0}})
    return sk.Average([tmp_path / "a", tmp_path / "b"]), rounded(mean(arrays), np.float32)


def test_sources_need_agree_only_within_at(tmp_path, retuned):
    source, exact = retuned
    for one in source, sk.Average([source, source]):
        assert_bits(sk.load(one, {"w": exact * 0}, at="params")["w"], exact)
        assert_bits(sk.open(one, at="params/")["w"][...], exact)
        sk.convert(one, tmp_path / "out", at="params", overwrite=True)
        assert_bits(sk.load(tmp_path / "out")["w"], exact)
        for call in sk.load, sk.open, sk.describe:
            with pytest.raises(sk.MismatchError, match="params_ema is not among"):
                call(one)
        for name in "opt/mu", "opt/nu", "opt/params":
            for at in "opt", name:
                with pytest.raises(sk.MismatchError, match=f"{name.replace('/', '.')} is "):
                    sk.load(one, at=at)


@pytest.mark.processes
def test_the_command_passes_over_no_leaf_that_lacks_a_mean(tmp_path, retuned):
    recipe = retuned[0]
    assert "params_ema" in command("show", recipe, code=6)
    assert "params_ema" in command("diff", tmp_path / "b", recipe, code=6)
    assert "values" in command("diff", tmp_path / "b", recipe, "--at", "params", code=1)


def test_a_difference_within_the_item_of_an_orbax_step_is_found(tmp_path):
    w = weights((4, 2))
    with ocp.CheckpointManager(tmp_path) as manager:
        for step, params in enumerate([{"w": w, "first": w}, {"w": w}]):
            manager.save(step, args=ocp.args.StandardSave({"params": params, "same": w}))
    source = sk.Average([tmp_path / "0", tmp_path / "1"])
    for item in "", "default/":
        assert_bits(sk.load(source, w * 0, at=f"{item}same"), w)
        for like in None, {"w": w}:
            with pytest.raises(sk.MismatchError, match="first is not among"):
                sk.load(source, like, at=f"{item}params")


@pytest.mark.parametrize(
    ("sources", "factors"),
    [([], None), ("ab", None), ({"a", "b"}, None), ([1], None), (["a"], [1, 2])]
    + [(["a", "b"], factors) for factors in ([0, 0], [2, -1], [1, np.nan], [1, np.inf], "12")],
)
def test_bad_arguments_are_refused(sources, factors):
    with pytest.raises(sk.MismatchError, match=r"source|weights"):
        sk.Average(sources, factors)


def test_damage_and_absence_name_their_source(tmp_path):
    paths = save_steps(tmp_path, [noise((100, 100), seed=seed) for seed in range(2)])
    flip(largest_pack(paths[0]), 20_000)
    for call in sk.load, sk.verify:
        with pytest.raises(sk.CorruptError, match=f"{paths[0]}.*"):
            call(sk.Average(paths))
    with pytest.raises(sk.NotFoundError, match="absent"):
        sk.load(sk.Average([tmp_path / "absent", paths[1]]))


def test_a_mean_waits_for_the_saves_of_its_sources(tmp_path):
    for n in (1, 2):
        sk.save_async(tmp_path / str(n), np.full(1 << 18, n, np.float32))
    assert (sk.load(sk.Average([tmp_path / "1", tmp_path / "2"])) == 1.5).all()


def test_a_source_may_be_in_a_bucket(tmp_path, s3):
    arrays = [weights((600, 1000), seed=seed) for seed in range(2)]
    sk.save(f"{s3.url}/0", arrays[0], storage_options=s3.options)
    sk.save(tmp_path / "1", arrays[1])
    loaded = sk.load(sk.Average([f"{s3.url}/0", tmp_path / "1"]), storage_options=s3.options)
    assert_bits(loaded, rounded(mean(arrays), np.float32))


@pytest.mark.processes
def test_each_process_reads_only_what_its_shards_need(tmp_path):
    def work(rank, paths, factors, exact):
        def bytes_read():
            with open("/proc/self/io") as file:
                return int(file.readline().split()[1])

        like = spread(exact, ("x",))
        sk.load(paths[0], like, at="params/w")
        before = bytes_read()
        loaded = sk.load(sk.Average(paths, factors[rank]), like, at="params/w")
        assert_bits(loaded, exact)
        return (bytes_read() - before) / exact.nbytes

    arrays = [weights((1024, 1024), seed=seed) for seed in range(2)]
    paths = [tmp_path / f"{n}.safetensors" for n in range(2)]
    for path, array in zip(paths, arrays, strict=True):
        sk.convert({"params": {"w": array}}, path)
    exact = rounded(mean(arrays), np.float32)
    with Job(2) as job:
        assert job.run(work, paths, [None, None], exact) == pytest.approx([1, 1], abs=0.1)
        errors = job.attempt(work, paths, [[1, 2], [2, 1]], exact)
    assert all("different checkpoints" in str(error) for error in errors)


@pytest.mark.processes
def test_memory_stays_within_the_limit(tmp_path):
    sk.save(tmp_path / "a", np.broadcast_to(weights((4096,)), (3072, 4096)), compression="none")
    measure = """
        from tests.support.scripts import growth

        source = sk.Average([f"{sys.argv[1]}/a"] * 3)
        convert, load = sk.convert, sk.load
        options = {"memory_limit": 32 << 20}
        print(growth(lambda: convert(source, f"{sys.argv[1]}/b", compression="none", **options)))
        print(growth(lambda: load(source, **options)) - 48)
    """
    peaks = [int(line) for line in scripts.run(measure, tmp_path)[0].split()]
    assert len(peaks) == 2
    assert max(peaks) <= 32
