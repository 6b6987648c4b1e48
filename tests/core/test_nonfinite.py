"""Each save counts the NaNs and infinities of each leaf. NumPy is the oracle."""

import jax
import numpy as np
import pytest

import shardkeep as sk
from tests.project.test_command import ask, run
from tests.support.jobs import spread
from tests.support.oracle import DTYPES, noise, sharded


def counts(path):
    return {leaf.name: leaf.nonfinite for leaf in sk.describe(path).leaves}


def count(array):
    with np.errstate(invalid="ignore"):
        return int(np.count_nonzero(~np.isfinite(array)))


def spoilt(shape, seed=0):
    """Random bits, of which about one float in 256 is a NaN."""
    return noise(shape, np.float32, seed)


@pytest.mark.parametrize("compression", ["none", "float"])
def test_every_dtype_is_counted(path, compression):
    tree = {dtype.name: noise((20_000,), dtype) for dtype in DTYPES}
    sk.save(path, tree, compression=compression)
    assert counts(path) == {name: count(array) for name, array in tree.items()}


def test_python_numbers_and_scalars_are_counted(path):
    nan, inf = float("nan"), float("inf")
    tree = [nan, -inf, 1.5, complex(0, inf), complex(nan, nan), 2j, np.float16(inf), 3, "nan"]
    sk.save(path, tree)
    assert list(counts(path).values()) == [1, 1, 0, 1, 1, 0, 1, 0, 0]


def test_the_layout_in_memory_does_not_matter(path):
    array = spoilt((1024, 1536))
    tree = {
        "tiled": array,
        "transposed": array.T,
        "strided": array[::3, 1::2],
        "swapped": array.view(np.uint32).astype(">u4").view(">f4"),
        "broadcast": np.broadcast_to(array[0], (5, 1536)),
        "sharded": jax.device_put(array, sharded([None, "x"])),
        "replicated": jax.device_put(array, sharded()),
        "empty": array[:0],
    }
    sk.save(path, tree)
    assert counts(path) == {name: count(np.asarray(leaf)) for name, leaf in tree.items()}


def test_tiles_that_are_shared_or_patched_are_counted(tmp_path):
    tree = {
        "frozen": spoilt((1 << 20,), 1),
        "patched": spoilt((1 << 20,), 2),
        "small": spoilt((999,)),
    }
    with sk.Checkpointer(tmp_path, incremental=True) as ckpt:
        for step in range(3):
            tree["patched"][step] = np.inf
            report = ckpt.save(step, tree).result()
            assert counts(tmp_path / str(step)) == {name: count(x) for name, x in tree.items()}
    assert report.written_bytes < report.stored_bytes / 10


def test_the_counts_of_all_processes_add_up_and_outlast_a_conversion(job, path):
    array = spoilt((64, 1024))

    def save(rank, path, array):
        own = sk.PerProcess({"a": np.full(rank, np.nan), "b": float("inf") if rank == 2 else 0.0})
        tree = {"host": array, "own": own, "same": spread(array), "split": spread(array, ["x"])}
        sk.save(path, tree)

    job.run(save, path, array)
    expected = dict.fromkeys(["host", "same", "split"], count(array))
    for rank in range(4):
        expected |= {f"own/{rank}/a": rank, f"own/{rank}/b": int(rank == 2)}
    assert counts(path) == expected
    sk.convert(path, path.with_name("copy"))
    assert counts(path.with_name("copy")) == expected


def test_a_conversion_counts_what_it_writes(tmp_path):
    tree = {"a": np.ones(3, np.float32), "b": {"c": spoilt((4096,)), "d": np.ones(2, np.float32)}}
    sk.save(tmp_path / "all", tree)
    sk.convert(tmp_path / "all", tmp_path / "part", at="b", rename={"c": "z"})
    assert counts(tmp_path / "part") == {"z": count(tree["b"]["c"]), "d": 0}
    sk.convert(tmp_path / "all", tmp_path / "other.safetensors")
    assert set(counts(tmp_path / "other.safetensors").values()) == {None}
    sk.convert(tmp_path / "other.safetensors", tmp_path / "back")
    assert sorted(counts(tmp_path / "back").values()) == [0, 0, count(tree["b"]["c"])]


def test_the_command_and_the_table_show_counts_only_where_there_are_any(path):
    with sk.Checkpointer(path) as ckpt:
        ckpt.save(1, {"w": np.zeros(40), "b": np.zeros(2)})
        ckpt.save(2, {"w": np.full(40, np.nan), "b": np.zeros(2)})
    for output in run("show", path / "1"), run("verify", path / "1"), str(sk.describe(path / "1")):
        assert "nonfinite" not in output.replace(str(path), "")

    assert [step["nonfinite"] for step in ask("ls", path)["steps"]] == [0, 40]
    assert {leaf["name"]: leaf["nonfinite"] for leaf in ask("show", path)["leaves"]} == counts(
        path / "2"
    )
    assert [step["nonfinite"] for step in ask("verify", path)["steps"]] == [0, 40]
    for output in run("ls", path), run("show", path), str(sk.describe(path / "2")):
        assert "nonfinite" in output and " 40" in output
    assert "w has NaNs or infinities: 40" in run("verify", path)
