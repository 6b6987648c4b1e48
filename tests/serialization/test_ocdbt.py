"""OCDBT databases and transactions, as TensorStore sees them."""

import asyncio
import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorstore as ts

import shardkeep as sk
from shardkeep import serialization as ours
from tests.support.oracle import assert_bits, noise, sharded
from tests.support.serialized import (
    arrays_in,
    database,
    dump,
    read,
    stored,
    write,
)


def spec_of(path, name, **config):
    spec = ours.get_tensorstore_spec(path / name, ocdbt=True)
    spec["kvstore"]["config"] = config
    return spec


def test_one_call_is_one_version_and_a_failed_call_is_none(path):
    arrays = [jax.device_put(noise((8, 64), seed=i), sharded(["x"])) for i in range(3)]
    ours.run_serialization(arrays, [spec_of(path, name) for name in "abc"])
    assert [version["root"]["statistics"]["num_keys"] for version in dump(path)["versions"]] == [27]
    before = sorted(path.rglob("*"))
    specs = [spec_of(path, "a"), spec_of(path, "d"), spec_of(path, "e") | {"dtype": "int8"}]
    with pytest.raises(sk.MismatchError, match="does not fit int8"):
        ours.run_serialization(arrays[::-1], specs)
    assert (arrays_in(path), sorted(path.rglob("*"))) == (list("abc"), before)
    assert_bits(stored(spec_of(path, "a")), arrays[0])


@pytest.mark.parametrize("compression", [None, {"id": "zstd", "level": 5}])
def test_a_deep_tree_follows_the_config(path, compression):
    config = {"max_decoded_node_bytes": 200, "max_inline_value_bytes": 20}
    config |= {"compression": compression, "uuid": "0f" * 16, "version_tree_arity_log2": 2}
    spec, value = spec_of(path, "a", **config) | {"metadata": {"chunks": [1, 3]}}, noise((64, 16))
    write(ours, value, spec)
    assert dump(path)["versions"][-1]["root_height"] > 1
    # TensorStore refuses to open a database whose config differs from the spec's.
    assert_bits(stored(spec), value)
    assert_bits(read(ours, spec), value)


@pytest.mark.parametrize("arity", [1, 2])
def test_taking_turns_with_tensorstore_keeps_every_key_and_every_version(path, arity):
    config = {"version_tree_arity_log2": arity, "max_decoded_node_bytes": 600}
    database(path, config=config).write(b"\xff not text", b"kept").result()
    first, names = dump(path)["versions"][-1]["generation_number"], []
    for i in range(19):
        names.append(f"{i:02}")
        if i % 5 == 3:
            database(path).write(f"{names[-1]}/.zarray", b"x" * 50 * i).result()
        else:
            ours.run_serialization([jax.device_put(np.arange(100 * i))], [spec_of(path, names[-1])])
    for count in range(len(names) + 1):
        assert arrays_in(path, version=first + count) == names[:count]
    assert database(path)[b"\xff not text"] == b"kept"
    assert_bits(stored(spec_of(path, "01")), np.arange(100, dtype=np.int32))


def test_a_database_that_refers_to_others_can_be_added_to(path):
    value = noise((64, 8))
    write(ours, value, spec_of(path / "part", "a"))
    context = ts.Context()
    part, whole = (database(folder, context) for folder in (path / "part", path))
    with ts.Transaction(atomic=True) as transaction:
        part.experimental_copy_range_to(whole.with_transaction(transaction)).result()
    write(ours, -value, spec_of(path, "b"))
    assert_bits(stored(spec_of(path, "a")), value)
    assert_bits(stored(spec_of(path, "b")), -value)


def test_writers_that_know_nothing_of_each_other_lose_nothing(path):
    def add(i):
        if i % 3 == 0:
            database(path).write(f"{i:02}/.zarray", b"theirs").result()
        else:
            ours.run_serialization([jnp.arange(4)], [spec_of(path, f"{i:02}")])

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        list(pool.map(add, range(30)))
    assert arrays_in(path) == [f"{i:02}" for i in range(30)]


@pytest.mark.parametrize("atomic", [True, False])
def test_a_transaction_publishes_when_it_commits(path, atomic):
    manager, value, seen = ours.GlobalAsyncCheckpointManager(), noise((8, 8)), []
    array, plain = jax.device_put(value, sharded(["x"])), ours.get_tensorstore_spec(path / "plain")
    with ts.Transaction(atomic=atomic) as transaction:
        manager.serialize(
            [array, array],
            [spec_of(path, "a"), plain],
            on_commit_callback=lambda: seen.extend(arrays_in(path)),
            transaction=transaction,
        )
        asyncio.run(ours.async_serialize(array, spec_of(path, "b"), transaction=transaction))
        array.delete()
        manager.wait_until_finished()
        assert not path.exists()
    assert seen == ["a", "b"]
    assert len(dump(path)["versions"]) == 1
    for spec in (spec_of(path, "a"), spec_of(path, "b"), plain):
        assert_bits(stored(spec), value)
    manager.wait_until_finished()


def test_a_transaction_may_be_let_go_of_while_it_commits(path):
    async def start():
        commits, transaction = [], ts.Transaction(atomic=True)
        for name in "ab":
            spec = spec_of(path, name)
            await ours.async_serialize(jnp.ones(3), spec, commits, transaction=transaction)
        return [*commits, transaction.commit_async()]

    for commit in asyncio.run(start()):
        commit.result()
    assert arrays_in(path) == ["a", "b"]


def test_an_aborted_transaction_publishes_nothing(path):
    manager, transaction, calls = ours.GlobalAsyncCheckpointManager(), ts.Transaction(), [1]
    arguments = [jnp.ones(3)], [spec_of(path, "a")]
    manager.serialize(*arguments, on_commit_callback=calls.clear, transaction=transaction)
    transaction.abort()
    manager.wait_until_finished()
    assert calls and not path.exists()
    with pytest.raises(sk.MismatchError, match="already been committed or aborted"):
        manager.serialize(*arguments, transaction=transaction)


def test_a_write_that_fails_fails_its_transaction(path):
    path.touch()
    manager, transaction = ours.GlobalAsyncCheckpointManager(), ts.Transaction()
    manager.serialize([jnp.ones(3)], [spec_of(path, "a")], transaction=transaction)
    commit = transaction.commit_async()
    with pytest.raises(sk.StorageError):
        manager.wait_until_finished()
    assert commit.exception() is not None
