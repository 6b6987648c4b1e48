"""What a sampler gets, and at what cost."""

import collections
import gc
import logging
import weakref

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from flax import nnx

import shardkeep as sk
from tests.live.histories import History, assert_weights, eventually, kinds, nudged, publish
from tests.support import accelerators, releases
from tests.support.oracle import (
    DTYPES,
    abstract,
    assert_bits,
    assert_same,
    noise,
    scatter,
    sharded,
    weights,
)

BF16 = ml_dtypes.bfloat16


@pytest.mark.posed
def test_a_sampler_on_another_mesh_gets_each_version_cast_and_mapped(path):
    mapping = sk.WeightMap(
        [
            sk.MapRule("embed", "embed", "v e -> e v"),
            sk.MapRule("layers", "layer{l}", "l a b -> l b a"),
        ]
    )
    masters = {"embed": weights((1024, 768)), "layers": weights((2, 64, 96), seed=1)}

    def expected():
        cast = {name: x.astype(BF16) for name, x in masters.items()}
        layers = {f"layer{i}": layer.T for i, layer in enumerate(cast["layers"])}
        return {"embed": cast["embed"].T, **layers}

    like = {name: abstract(x, sharded(["y", "x"], (2, 2))) for name, x in expected().items()}
    params = None
    with sk.Publisher(path, dtype=BF16) as out, sk.Subscriber(path, like, mapping=mapping) as feed:
        for step in range(4):
            masters = {name: x + weights(x.shape, seed=step) * 1e-4 for name, x in masters.items()}
            state = jax.device_put(masters, sharded([None, "x"]))
            out.publish(step, state)
            jax.tree.map(lambda array: array.delete(), state)
            params, version = feed.update(params, at_least=step)
            assert version == step
            assert_weights(params, expected())
            assert params["embed"].sharding == like["embed"].sharding
    assert list(kinds(path).values()) == ["full", "patch", "patch", "patch"]


def test_a_changed_value_costs_at_most_a_byte_and_a_half(path):
    shapes = {"embed": (2048, 1024), **{f"w{i}": (256, 256) for i in range(16)}, "norm": (256,)}
    history = History(shapes=shapes)
    changed = 0.01 * sum(x.size for x in history[0].values())

    def size():
        return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())

    with sk.Publisher(path) as out:
        out.publish(0, jax.device_put(history[0], sharded(["x"]))).result()
        before = size()
        report = out.publish(1, jax.device_put(history[1], sharded(["x"]))).result()
    assert report.written_bytes == report.stored_bytes == size() - before
    assert report.written_bytes <= 1.5 * changed
    assert report.written_bytes * 130 <= report.nbytes


def test_every_dtype_is_patched_exactly(path):
    tree = {dtype.name: noise((40, 50), dtype) for dtype in DTYPES}
    tree |= {"scalar": np.float32(1), "empty": np.zeros((0, 3)), "columns": noise((70, 30)).T}
    with sk.Publisher(path) as out, sk.Subscriber(path) as feed:
        for step in range(3):
            out.publish(step, tree)
            assert_same(feed.update(at_least=step)[0], tree)
            for name in [dtype.name for dtype in DTYPES] + ["columns"]:
                other = noise(tree[name].shape, tree[name].dtype, seed=step + 1)
                tree[name] = tree[name].copy(order="K")
                tree[name][::7, ::5] = other[::7, ::5]
            tree["scalar"] += 1
    assert kinds(path) == {0: "full", 1: "patch", 2: "patch"}


def test_plain_values_and_keys_change_within_a_patch(path):
    def tree(step):
        values = {"step": step, "note": "ab"[step % 2], "rate": -0.0 * (-1) ** step, "none": None}
        return {"w": weights((64, 64)), "key": jax.random.key(step), **values}

    with sk.Publisher(path) as out:
        for step in range(4):
            out.publish(step, tree(step))
    assert list(kinds(path).values()) == ["full"] + ["patch"] * 3
    with sk.Subscriber(path, tree(0)) as feed:
        got, want = feed.update()[0], tree(3)
    assert_bits(jax.random.key_data(got.pop("key")), jax.random.key_data(want.pop("key")))
    assert_same(got, want)


def test_another_tree_and_a_step_that_changes_everything_are_full_versions(path):
    first = {"w": weights((1024, 1024), BF16), "head": weights((64, 1024), BF16)}
    new_head = first | {"head": weights((64, 1024), BF16, seed=1)}
    all_new = {name: nudged(x, 1.0) for name, x in new_head.items()}
    trees = [first, new_head, all_new, all_new | {"more": np.arange(3)}]
    trees.append(trees[-1])
    seen = {}
    with sk.Publisher(path) as out, sk.Subscriber(path) as feed:
        for step, tree in enumerate(trees):
            report = out.publish(step, tree).result()
            assert report.written_bytes < 1.05 * report.nbytes
            assert_weights(feed.update(at_least=step)[0], tree)
            seen |= kinds(path)
    assert list(seen.values()) == ["full", "patch", "full", "full", "patch"]


def test_update_waits_only_when_asked_to(path):
    history = History()
    with sk.Publisher(path) as out, sk.Subscriber(path) as feed:
        with pytest.raises(TimeoutError, match="no version has arrived"):
            feed.update(timeout=0)
        publish(out, history, [5])
        params, _ = feed.update()
        assert feed.update(params)[0] is params
        assert feed.update(params, at_least=5, timeout=0)[0] is params
        with pytest.raises(TimeoutError, match="from 6 up"):
            feed.update(params, at_least=6, timeout=0.05)
        # Arrays that did not come from the last update are never taken for its version.
        others, version = feed.update(history[0])
        assert version == 5
        assert_weights(others, history[5])
    with pytest.raises(sk.MismatchError, match="closed"):
        feed.update(params)


def test_an_earlier_result_without_arrays_is_not_taken_for_the_last(path):
    with sk.Publisher(path) as out, sk.Subscriber(path) as feed:
        out.publish(0, {"rate": 0.5})
        first, _ = feed.update()
        out.publish(1, {"rate": 0.25})
        second, _ = feed.update(first, at_least=1)
        assert feed.update(second)[0] is second
        assert feed.update(first) == ({"rate": 0.25}, 1)


def test_a_stateful_object_is_set_in_place_and_its_old_arrays_are_freed(path):
    class Model:
        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    history = History(shapes={"w": (64, 64)})
    model = Model()
    model.state = {"w": jnp.zeros((64, 64), BF16)}
    with sk.Publisher(path) as out, sk.Subscriber(path, model) as feed:
        for step in range(2):
            old = weakref.ref(model.state["w"])
            out.publish(step, history[step])
            assert feed.update(model, at_least=step) == (model, step)
            assert_weights(model.state, history[step])
            gc.collect()
            assert old() is None


@pytest.mark.parametrize("on_devices", [False, True])
def test_later_versions_leave_earlier_results_alone(path, on_devices):
    history = History()
    like = jax.eval_shape(lambda: history[0]) if on_devices else None
    with sk.Publisher(path) as out, sk.Subscriber(path, like) as feed:
        results = []
        for step in range(3):
            publish(out, history, [step])
            results.append(feed.update(at_least=step)[0])
    for step, result in enumerate(results):
        assert_weights(result, history[step])


def test_versions_that_arrive_during_a_load_do_not_reach_it(path, monkeypatch):
    history = History()
    read = sk._load.reader.Reader.read
    with sk.Publisher(path) as out, sk.Subscriber(path) as feed:

        def read_late(reader, wanted):
            publish(out, history, [1, 2])
            eventually(lambda: feed._follower.arrived.number == 2)
            read(reader, wanted)

        publish(out, history, [0])
        with monkeypatch.context() as patch:
            patch.setattr(sk._load.reader.Reader, "read", read_late)
            params, version = feed.update()
        assert version == 0
        assert_weights(params, history[0])
        params, version = feed.update(params)
        assert version == 2
        assert_weights(params, history[2])


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_an_update_needs_little_more_device_memory_than_the_weights(path, platform):
    history = History(shapes={"embed": (256, 128), **{f"w{i}": (64, 128) for i in range(36)}})
    sharding = sharded(["x"], (2,))
    sizes = [x.nbytes // 2 for x in history[0].values()]
    with accelerators.simulated(platform) as link, sk.Publisher(path) as out:
        params = jax.device_put(history[5], sharding)
        with sk.Subscriber(path, params) as feed:
            for step in range(2):
                publish(out, history, [step])
                old = params
                params, _ = feed.update(params, at_least=step)
                assert all(array.is_deleted() for array in old.values())
        assert sum(sizes) < max(link.peak.values()) <= 1.1 * sum(sizes) + max(sizes)
    assert_weights(params, history[1])


def test_a_version_that_does_not_fit_leaves_the_weights_usable(path):
    history = History()
    with sk.Publisher(path) as out, sk.Subscriber(path, jax.device_put(history[0])) as feed:
        publish(out, history, [0])
        params, _ = feed.update()
        out.publish(1, history[1] | {"norm": np.zeros(5, BF16)})
        with pytest.raises(sk.MismatchError, match="norm"):
            feed.update(params, at_least=1)
        assert_weights(params, history[0])
        publish(out, history, [2])
        assert_weights(feed.update(params, at_least=2)[0], history[2])


def test_after_an_interrupted_update_the_next_loads_anew(path, monkeypatch):
    history = History()
    read, calls = sk._load.reader.Reader.read, []

    def interrupt_second(reader, wanted):
        calls.append(wanted)
        if len(calls) == 2:
            raise KeyboardInterrupt
        read(reader, wanted)

    with sk.Publisher(path) as out, sk.Subscriber(path, jax.device_put(history[0])) as feed:
        publish(out, history, [0])
        params, _ = feed.update()
        publish(out, history, [1])
        monkeypatch.setattr(sk._load.reader.Reader, "read", interrupt_second)
        with pytest.raises(KeyboardInterrupt) as raised:
            feed.update(params, at_least=1)
        assert "has been donated" in raised.value.__notes__[0]
        assert_weights(feed.update(params)[0], history[1])


def test_like_keeps_its_containers_and_the_mesh_that_was_set(path):
    Pair = collections.namedtuple("Pair", "w b")
    tree = Pair(weights((64, 8)), np.arange(8, dtype=np.int32))
    mesh = sharded().mesh
    with releases.set_mesh(mesh):
        feed = sk.Subscriber(path, jax.tree.map(lambda x: abstract(x, None), tree))
    with sk.Publisher(path) as out, feed:
        out.publish(0, tree)
        params, _ = feed.update()
    assert type(params) is Pair and params.w.sharding.mesh == mesh
    assert_bits(params.w, tree.w)


def test_a_map_that_drops_a_tied_copy_checks_it_in_every_version(path):
    tied = sk.WeightMap([sk.MapRule("embed", "embed"), sk.MapRule("embed", "head", copy=True)])
    history = History(shapes={"embed": (64, 64)})
    with sk.Publisher(path) as out, sk.Subscriber(path, mapping=tied.inverse) as feed:
        for step in range(2):
            out.publish(step, history[step] | {"head": history[step]["embed"].copy()})
            assert_weights(feed.update(at_least=step)[0], history[step])
        out.publish(2, history[2] | {"head": history[1]["embed"]})
        with pytest.raises(sk.MismatchError, match="head"):
            feed.update(at_least=2)


def test_an_nnx_model_with_a_tied_weight_is_updated(path):
    class Model(nnx.Module):
        def __init__(self, values):
            self.embed = self.head = nnx.Param(jnp.asarray(values))

    history = History(shapes={"w": (64, 64)})
    model = Model(history[5]["w"])
    with sk.Publisher(path) as out, sk.Subscriber(path, model) as feed:
        for step in range(3):
            out.publish(step, Model(history[step]["w"]))
            model, _ = feed.update(model, at_least=step)
            assert model.embed is model.head
            assert_bits(model.head[...], history[step]["w"])
            assert feed.update(model)[0] is model
    assert kinds(path)[2] == "patch"


def test_a_cast_leaves_integers_and_quantised_floats_alone_and_refuses_an_overflow(path):
    tree = {"q": noise((8,), ml_dtypes.float8_e4m3fn), "i": np.arange(3), "w": weights((8,))}
    with sk.Publisher(path, dtype=jnp.float16) as out, sk.Subscriber(path) as feed:
        out.publish(0, tree)
        assert_same(feed.update()[0], tree | {"w": tree["w"].astype(np.float16)})
        with pytest.raises(sk.MismatchError, match="cannot publish w"):
            out.publish(1, tree | {"w": np.full(8, 1e6, np.float32)}).result()
        tree["w"] = scatter(tree["w"], 0.5)
        out.publish(1, tree)
        assert_bits(feed.update(at_least=1)[0]["w"], tree["w"].astype(np.float16))


def test_bad_calls_say_what_is_wrong(path):
    with pytest.raises(sk.MismatchError, match="full_every"):
        sk.Publisher(path, full_every=0)
    with pytest.raises(sk.MismatchError, match="floating-point"):
        sk.Publisher(path, dtype=np.int8)
    with pytest.raises(sk.MismatchError, match="WeightMap"):
        sk.Subscriber(path, mapping={})
    with sk.Publisher(path) as out:
        with pytest.raises(sk.UnsupportedError, match="PerProcess"):
            out.publish(1, {"own": sk.PerProcess(1)})
        out.publish(1, {"w": 1})
        for version in (1, 0, -1, 2.5, 1 << 63):
            with pytest.raises(sk.MismatchError, match="version"):
                out.publish(version, {"w": 1})
    with pytest.raises(sk.MismatchError, match="closed"):
        out.publish(2, {"w": 1})


def test_each_publish_and_update_logs_its_bytes_and_time(path, caplog):
    history = History()
    caplog.set_level(logging.INFO, "shardkeep")
    with sk.Publisher(path) as out, sk.Subscriber(path) as feed:
        for step in range(2):
            publish(out, history, [step])
            feed.update(at_least=step)
    first, fetched, second, patched = caplog.messages
    assert first.startswith(f"Published version 0 in {path}: 1.3 MiB of weights as a full version")
    assert fetched.startswith(f"Updated to version 0 of {path}: fetched 1.3 MiB, waited")
    assert "as a patch of 8." in second and "fetched 7." in patched
