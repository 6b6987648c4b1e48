"""Jobs whose devices have memory of their own, on a simulated accelerator."""

import gc
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shardkeep as sk
from shardkeep._devices import collectives, transfer
from shardkeep._distributed.group import ProcessGroup
from shardkeep._load import shares
from shardkeep._save.contents import Contents
from tests.support import releases
from tests.support.accelerators import device_bytes, simulated
from tests.support.jobs import spread
from tests.support.oracle import abstract, assert_bits, flip, noise

MIB = 1 << 20


def test_a_process_copies_only_what_it_writes_through_all_its_devices(job, path):
    def save(rank, path):
        tree = {"stacked": spread(noise((6, 1024, 1536))), "bias": spread(noise((100,)))}
        with simulated() as link, jax.transfer_guard("disallow"):
            written = sk.save_async(path, tree, compression="none").result().written_bytes
        assert 0.99 * written <= link.to_host.total() <= 1.1 * written
        assert len(link.to_host) == 2
        assert min(link.to_host.values()) > written / 3

    job.run(save, path)
    assert_bits(sk.load(path)["stacked"], noise((6, 1024, 1536)))


def test_devices_that_number_the_processes_in_another_way_are_named(job):
    def prepare(rank):
        group = ProcessGroup(range(4), (rank + 1) % 4, is_whole_job=True)
        Contents({"replicated": spread(noise((8,)))}, group)
        with pytest.raises(sk.UnsupportedError, match=f"w: its cpu devices .* process {rank},"):
            Contents({"w": spread(noise((8,)), ["x"])}, group)

    job.run(prepare)


def test_a_broadcast_crosses_the_link_once_and_stays_on_the_devices(job, path):
    values = {f"w{i}": noise((2048, 2048), jnp.bfloat16, seed=i) for i in range(4)}
    sk.save(path, values)

    def load(rank, path, limit):
        value = noise((2048, 2048), jnp.bfloat16, seed=3)
        like = {f"w{i}": abstract(value, spread(value).sharding) for i in range(4)}
        with simulated() as link, jax.transfer_guard("disallow"):
            got = sk.load(path, like, broadcast=True, memory_limit=limit)
        assert_bits(got["w3"], value)
        assert not link.to_host
        return link.to_device.total(), link.events.count("gather"), max(link.peak.values())

    for limit, count in ((None, 1), (16 * MIB, 4)):
        sent, gathers, peaks = zip(*job.run(load, path, limit), strict=True)
        assert 32 * MIB <= sum(sent) <= 1.1 * 32 * MIB
        assert set(gathers) == {count}
    # Beside the state, one wave of half the limit, and one leaf whose dtype is being changed.
    assert max(peaks) <= (32 + 8 + 8) * MIB


def test_a_broadcast_of_a_large_chunk_takes_several_rounds_and_every_kind_of_leaf(job, path):
    ocp = pytest.importorskip("orbax.checkpoint")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, {"chunk": np.arange(3 * 700 * 1000, dtype=np.int32).reshape(3, -1)})
    sk.save(path.with_name("kinds"), kinds())

    def load(rank, path):
        chunk = np.arange(3 * 700 * 1000, dtype=np.int32).reshape(3, -1)
        like = {name: spread(value, ["y"], (-1, 2)) for name, value in kinds().items()}
        like["offloaded"] = abstract(
            like["offloaded"], releases.offloaded(like["offloaded"].sharding)
        )
        with simulated() as link:
            got = sk.load(path, {"chunk": spread(chunk)}, broadcast=True, memory_limit=8 * MIB)
            assert link.events.count("gather") > 1
            assert_bits(got["chunk"], chunk)
            got = sk.load(path.with_name("kinds"), like, broadcast=True)
        for name, value in kinds().items():
            assert_bits(got[name], value)
            assert got[name].sharding == like[name].sharding

    job.run(load, path)


def kinds():
    dtypes = {"flags": bool, "packed": jnp.int4, "complex": np.complex64, "offloaded": np.float32}
    return {name: noise((6, 5), dtype) for name, dtype in dtypes.items()}


@pytest.mark.parametrize("replicas", [2, 7, 512])
def test_the_plan_of_a_broadcast_moves_each_element_once(replicas):
    forms = [
        shares.Form((), 4, []),
        shares.Form((3,), 1, [[0]]),
        shares.Form((2, 700, 900), 8, [[0], [0], [0]]),
        shares.Form((1000, 1000), 2, [range(0, 1000, 300), range(0, 1000, 128)]),
    ]
    counts = [np.zeros(form.shard, int) for form in forms]
    for plan in shares.plan_waves(forms, replicas, MIB):
        assert plan.round_bytes <= 2 * MIB
        for span in (span for round in plan.rounds for span in round.spans):
            assert span.offset % plan.round_bytes + span.nbytes <= plan.round_bytes
            counts[span.array][tuple(map(slice, span.box.start, span.box.stop))] += 1
    assert all((count == 1).all() for count in counts)


@pytest.mark.parametrize("wave", [64 * MIB, 512 * MIB])
@pytest.mark.parametrize(("mib", "most"), [(64, 256), (10 << 10, 21 << 10)])
def test_what_a_device_gathers_does_not_grow_with_thousands_of_replicas(wave, mib, most):
    replicas = collectives.row_length(4096)
    form = shares.Form((mib, MIB), 1, [range(mib), [0]])
    plans = shares.plan_waves([form], replicas, wave)
    gathered = [replicas * plan.round_bytes for plan in plans for _ in plan.rounds]
    assert max(gathered) <= 768 * MIB
    assert sum(gathered) <= most * MIB


def test_many_replicas_gather_in_groups(job, path):
    values = {"rows": noise((2048, 1024)), "scalar": noise(()), "packed": noise((6, 5), jnp.int4)}
    sk.save(path, values)

    def load(rank, path, values):
        like = {name: spread(value) for name, value in values.items()}
        like["rows"] = spread(values["rows"], ["y"], (-1, 2))
        with simulated() as link, pytest.MonkeyPatch.context() as patch:
            patch.setattr(collectives, "_LONGEST_ROW", 3)
            got = sk.load(path, like, broadcast=True)
        for name, value in values.items():
            assert_bits(got[name], value)
        return link.to_device.total()

    # The four holders of each half make two rows.
    assert 16 * MIB <= sum(job.run(load, path, values)) <= 17 * MIB


def test_a_broadcast_keeps_the_bits_that_a_sum_would_change(job, path):
    odd = np.array([0x8000_0000, 1, 0x7FA0_0001, 0x8000_0001] * 4, np.uint32)
    values = {"real": odd.view(np.float32), "complex": odd.view(np.complex64)}
    sk.save(path, values)

    def load(rank, path, values):
        like = {name: spread(value) for name, value in values.items()}
        with simulated("tpu"):
            got = sk.load(path, like, broadcast=True)
        for name, value in values.items():
            assert_bits(got[name], value)

    job.run(load, path, values)


def test_a_device_with_no_room_for_the_result_keeps_all_out_of_the_collective(job, path):
    def load(rank, path):
        value = noise((2048, 1024))
        like = abstract(value, spread(value).sharding)
        gc.collect()
        # Its part has 1 MiB, and the result 8 MiB.
        with (
            simulated(device_cap=4 * MIB if rank == 1 else None) as link,
            pytest.raises(jax.errors.JaxRuntimeError if rank == 1 else sk.PeerError),
        ):
            sk.load(path, like, broadcast=True)
        assert "gather" not in link.events

    sk.save(path, noise((2048, 1024)))
    job.run(load, path)


def test_a_collective_that_never_ends_is_an_error_after_the_timeout(job, path):
    def load(rank, path):
        never_ready = types.SimpleNamespace(is_ready=lambda: False)
        like = spread(noise((8, 8)))
        # The first load compiles, so that no process is late for the second.
        sk.load(path, like, broadcast=True)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(transfer.link, "run", lambda *_: never_ready)
            with pytest.raises(sk.PeerError, match="has not ended after 3 s"):
                sk.load(path, like, broadcast=True, timeout=3)

    sk.save(path, noise((8, 8)))
    job.run(load, path)


def test_after_a_damaged_step_no_process_holds_two_states(job, tmp_path):
    def save(rank, folder):
        with sk.Checkpointer(folder, keep=None) as run:
            for step in (1, 2):
                run.save(step, spread(noise((1024, 1024), seed=step), ["x"]))

    job.run(save, tmp_path)
    flip(next(tmp_path.glob("2/*-p2-*.pack")), 0)

    def resume(rank, folder):
        value = noise((1024, 1024), seed=1)
        like = abstract(value, spread(value, ["x"]).sharding)
        gc.collect(), gc.disable()
        try:
            before = device_bytes()
            with simulated() as link, sk.Checkpointer(folder) as run, warnings.catch_warnings():
                warnings.simplefilter("ignore")
                got, step = run.restore_or(like, init=pytest.fail)
            assert list((device_bytes() - before).values()) == [MIB // 2] * 2
        finally:
            gc.enable()
        assert step == 1
        assert_bits(got, value)
        return max(link.peak.values())

    assert job.run(resume, tmp_path) == [MIB // 2] * 4
