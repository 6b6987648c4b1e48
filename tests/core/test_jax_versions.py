"""What Shardkeep does for older releases of JAX, as far as any release can show it."""

import itertools
import random

import jax
import numpy as np
import pytest

import shardkeep as sk
from shardkeep import _jax_private, _jax_versions
from shardkeep._distributed.group import ProcessGroup
from shardkeep._distributed.kv_store import Coordinator, Mailbox
from shardkeep.sharding import MeshShardingHelper, with_sharding_annotation
from tests.support import releases
from tests.support.coordinators import MemoryClient, Watched
from tests.support.oracle import abstract, assert_bits, sharded

P = jax.sharding.PartitionSpec


def test_a_jax_that_is_too_old_is_refused_but_numpy_arrays_need_none(path, monkeypatch):
    value = np.arange(8, dtype=np.float32)
    array = jax.device_put(value)
    monkeypatch.setattr(jax, "__version__", "0.5.2")
    monkeypatch.setattr(jax, "__version_info__", (0, 5, 2))
    _jax_versions.supported_jax.cache_clear()
    sk.save(path, value)
    assert_bits(sk.load(path), value)
    for call in (
        lambda: sk.save(path.with_name("other"), array),
        lambda: sk.load(path, array),
        lambda: sk.load(path, abstract(value, None)),
        lambda: sk.load(path, sharding=sharded()),
    ):
        with pytest.raises(sk.UnsupportedError, match=r"JAX 0\.5\.3 or later.* JAX 0\.5\.2"):
            call()


def test_a_mesh_can_be_set_and_unset_for_a_while():
    mesh = sharded().mesh
    with releases.set_mesh(mesh):
        with _jax_versions.set_mesh(None):
            assert _jax_private.concrete_mesh() is None
            assert jax.sharding.get_abstract_mesh().empty
        assert _jax_private.concrete_mesh() == mesh
    with _jax_versions.set_mesh(mesh):
        assert jax.sharding.get_abstract_mesh() == mesh.abstract_mesh
    assert _jax_private.concrete_mesh() is None


def test_a_jitted_layer_follows_each_context_even_inside_a_mesh():
    helper = MeshShardingHelper([8], ["x"])
    layer = jax.jit(lambda x: with_sharding_annotation(x + 1, "hidden"))
    for spec in (P("x", None), P(None, "x"), P("x", None)):
        with helper.get_context(annotation_shardings={"hidden": spec}), helper.mesh:
            got = layer(np.zeros((8, 8), np.float32))
        assert got.sharding.is_equivalent_to(jax.NamedSharding(helper.mesh, spec), 2)


def test_the_memory_of_a_cpu_device_does_not_count_as_offloaded():
    assert _jax_versions.memory_kind(sharded()) in (None, "device")


def counts(order, client):
    mailbox = Mailbox(Coordinator(client, "loopback", 0), "call")
    groups = (ProcessGroup(range(len(order)), rank, is_whole_job=True) for rank in order)
    return [mailbox.count("left", group, retry=False) for group in groups], mailbox.read("left")


def test_without_counters_only_the_last_process_gets_the_full_count(monkeypatch):
    monkeypatch.delattr(MemoryClient, "key_value_increment")
    orders = [order for size in range(1, 6) for order in itertools.permutations(range(size))]
    orders += [random.Random(size).sample(range(size), size) for size in (6, 7, 33, 1000)]
    for order in orders:
        client = Watched(MemoryClient())
        size = len(order)
        assert counts(order, client) == ([1] * (size - 1) + [size], b"%d" % size)
        assert len(client.log) <= 3 * size


def test_without_counters_a_request_that_is_sent_twice_counts_once(monkeypatch):
    monkeypatch.delattr(MemoryClient, "key_value_increment")
    answered = set()

    def lose_first_reply(method, key, send):
        reply = send()
        if method == "key_value_set_bytes" and key not in answered:
            answered.add(key)
            raise RuntimeError("UNAVAILABLE: the reply was lost")
        return reply

    assert counts([2, 0, 1], Watched(MemoryClient(), lose_first_reply)) == ([1, 1, 3], b"3")
