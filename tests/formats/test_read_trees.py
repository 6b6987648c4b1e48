"""JAX's own format for pytrees, and Hugging Face's Flax models in parts."""

import collections
import json
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.serialization import to_bytes
from jax.experimental.array_serialization import pytree_serialization

import shardkeep as sk
from tests.support.oracle import assert_same, noise, sharded
from tests.support.samples import FLAX_INDEX, W, write_flax_parts

pytestmark = pytest.mark.engine


Moments = collections.namedtuple("Moments", ["nu", "mu"])
jax.export.register_namedtuple_serialization(Moments, serialized_name="tests.Moments")


def test_jaxs_format_keeps_its_containers_and_loads_onto_another_mesh(path):
    w, b = noise((16, 8), jnp.bfloat16), noise((8,))
    tree = {
        "params": {"w": jax.device_put(w, sharded(["x"])), "a/b": jnp.array(b)},
        "opt": (Moments(jnp.array(b + 1), jnp.array(b + 2)), None, [], {}),
        "order": collections.OrderedDict(z=jnp.int32(1), a=[jnp.int32(2)]),
    }
    pytree_serialization.save(tree, path)
    assert sk.describe(path).format == "jax"
    plain = {
        "opt": ({"nu": b + 1, "mu": b + 2}, None, [], {}),
        "order": {"z": np.array(1, np.int32), "a": [np.array(2, np.int32)]},
        "params": {"a/b": b, "w": w},
    }
    assert_same(sk.load(path), plain)
    like = jax.eval_shape(lambda: tree)
    like["params"]["w"] = jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=sharded([None, "x"]))
    got = sk.load(path, like)
    assert jax.tree.structure(got) == jax.tree.structure(tree)
    jax.tree.map(lambda a, b: assert_same(np.asarray(a), np.asarray(b)), got, tree)
    assert got["params"]["w"].sharding == like["params"]["w"].sharding


@pytest.mark.processes
def test_jaxs_format_has_no_commit_so_missing_data_is_never_silent(path):
    tree = {"ones": np.ones(4, np.float32), "zeros": np.zeros(4, np.float32)}
    copy = f"{path}-copy"
    pytree_serialization.save(jax.tree.map(jnp.array, tree), path)
    for call in (
        lambda: sk.load(path),
        lambda: sk.open(path)["zeros"][:],
        lambda: sk.convert(path, copy),
        lambda: sk.verify(path),
    ):
        with pytest.raises(sk.CorruptError, match='absent_chunks="fill"'):
            call()
    assert_same(sk.load(path, select="ones"), {"ones": tree["ones"]})
    assert_same(sk.load(path, absent_chunks="fill"), tree)
    assert_same(sk.open(path, absent_chunks="fill")["zeros"][:], tree["zeros"])
    sk.convert(path, copy, absent_chunks="fill")
    assert_same(sk.load(copy), tree)
    with pytest.warns(RuntimeWarning, match="no checksums"):
        sk.verify(path, absent_chunks="fill")
    with pytest.raises(sk.MismatchError, match="absent_chunks"):
        sk.load(path, absent_chunks="zeros")

    command = [sys.executable, "-m", "shardkeep", "verify", str(path)]
    refused = subprocess.run(command, capture_output=True, text=True)
    assert (refused.returncode, "--absent-chunks fill" in refused.stdout) == (1, True)
    assert subprocess.run([*command, "--absent-chunks=fill"], capture_output=True).returncode == 0
    copying = [*command[:3], "cp", str(path), f"{path}-same"]
    assert subprocess.run(copying, capture_output=True).returncode == 0
    with pytest.raises(sk.CorruptError, match="absent_chunks"):
        sk.load(f"{path}-same")

    shutil.rmtree(path / "array_store")
    with pytest.raises(sk.CorruptError, match=r"manifest\.ocdbt is missing"):
        sk.load(path)


def test_a_run_does_not_pass_over_a_step_in_jaxs_format_that_may_be_whole(path):
    path.mkdir()
    for step, value in [(1, jnp.ones(4)), (2, jnp.zeros(4))]:
        pytree_serialization.save({"w": value}, path / str(step))
    ckpt = sk.Checkpointer(path)
    like = {"w": np.ones(4, np.float32)}
    for call in (lambda: ckpt.restore_or(like), ckpt.load, lambda: ckpt.load(2)):
        with pytest.raises(sk.CorruptError, match="absent_chunks"):
            call()
    zeros = {"w": np.zeros(4, np.float32)}
    assert_same(ckpt.restore_or(like, absent_chunks="fill"), (zeros, 2))
    assert_same([ckpt.load(step, absent_chunks="fill") for step in (None, 2)], [zeros, zeros])


PARTS = [{"h/0/w": W, "wte": W + 1}, {"h/0/b": W[0], "h/1/w": W + 2}]


def test_a_flax_model_in_parts_is_one_tree(tmp_path):
    write_flax_parts(tmp_path, PARTS)
    expected = {"h": {"0": {"w": W, "b": W[0]}, "1": {"w": W + 2}}, "wte": W + 1}
    assert_same(sk.load(tmp_path), expected)
    (tmp_path / "flax_model.msgpack").write_bytes(to_bytes({"whole": W}))
    assert_same(sk.load(tmp_path), {"whole": W})
    assert_same(sk.load(tmp_path / FLAX_INDEX), expected)


def test_parts_and_index_that_disagree_are_an_error(tmp_path):
    write_flax_parts(tmp_path, PARTS)
    index = tmp_path / FLAX_INDEX
    listed = json.loads(index.read_text())["weight_map"]
    for weight_map, message in [
        (listed | {"head": listed["wte"]}, "lacks head"),
        (listed | {"head": "third.msgpack"}, "third.msgpack is missing"),
        (listed | {"head": "../other.msgpack"}, "leads outside"),
    ]:
        index.write_text(json.dumps({"weight_map": weight_map}))
        with pytest.raises(sk.CorruptError, match=message):
            sk.load(tmp_path)
    index.unlink()
    with pytest.raises(sk.NotFoundError, match=f"no {FLAX_INDEX}"):
        sk.load(tmp_path)
