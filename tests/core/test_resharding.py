import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import shardkeep as sk
from tests.support import releases
from tests.support.oracle import DTYPES, abstract, assert_bits, noise, sharded, size_of, weights
from tests.support.releases import Format, Layout

pytestmark = pytest.mark.posed


def is_placeable(dtype):
    """Each version of JAX names some dtypes that it cannot put on a CPU."""
    try:
        jax.device_put(np.zeros(1, dtype))
    except (TypeError, jax.errors.JaxRuntimeError):
        return False
    return True


JAX_DTYPES = list(filter(is_placeable, DTYPES))
MESHES = [(1,), (2,), (3,), (8,), (2, 2), (2, 3), (4, 2), (2, 2, 2)]


def random_sharding(rng, shape):
    mesh = MESHES[rng.integers(len(MESHES))]
    spec, left = [[] for _ in shape], list(shape)
    for name, size in rng.permutation(np.array(list(zip("xyz", mesh, strict=False)), object)):
        axis = rng.integers(len(shape) + 1)
        if axis < len(shape) and left[axis] % size == 0:
            spec[axis].append(name)
            left[axis] //= size
    kind = (AxisType.Auto, AxisType.Explicit)[rng.integers(2)]
    devices = rng.permutation(jax.devices())[: np.prod(mesh)].reshape(mesh)
    mesh = jax.sharding.Mesh(devices, tuple("xyz"[: len(mesh)]), axis_types=(kind,) * len(mesh))
    return jax.NamedSharding(
        mesh, jax.sharding.PartitionSpec(*(tuple(names) or None for names in spec))
    )


def put(value, sharding):
    return jax.make_array_from_callback(value.shape, sharding, lambda index: value[index])


@pytest.mark.parametrize("seed", range(40))
def test_any_shape_dtype_and_sharding_loads_onto_any_other(path, seed):
    rng = np.random.default_rng(seed)
    shapes = [
        tuple(rng.choice([0, 1, 2, 5, 6, 8, 12, 24], rng.integers(5)).tolist()) for _ in range(8)
    ]
    shapes.append([(1_500_000,), (1032, 1203), (24, 250, 264), (3, 600_008)][seed % 4])
    dtypes = [JAX_DTYPES[i] for i in rng.integers(len(JAX_DTYPES), size=len(shapes))]
    values = [noise(shape, dtype, seed) for shape, dtype in zip(shapes, dtypes, strict=True)]
    with releases.enable_x64():
        tree = [put(value, random_sharding(rng, value.shape)) for value in values]
        sk.save(path, tree, compression=("auto", "float", "none")[seed % 3])
        like = [abstract(value, random_sharding(rng, value.shape)) for value in values]
        for got, value, wanted in zip(sk.load(path, like), values, like, strict=True):
            assert got.sharding == wanted.sharding
            assert_bits(got, value)
    for got, value in zip(sk.load(path), values, strict=True):
        assert_bits(got, value)


@pytest.mark.parametrize("shape", [(16, 16, 32), (8, 0, 8), (8, 8, 0), (0, 8, 8)])
def test_small_shards_are_cut_from_one_read_along_any_axes(path, shape):
    rng = np.random.default_rng(0)
    values = [noise(shape, dtype) for dtype in (np.uint8, jnp.bfloat16, np.float32) * 12]
    sk.save(path, values)
    like = [abstract(value, random_sharding(rng, shape)) for value in values]
    for got, value in zip(sk.load(path, like), values, strict=True):
        for shard in got.addressable_shards:
            assert_bits(shard.data, value[shard.index])


@pytest.mark.parametrize("compression", ["none", "float"])
def test_every_dtype_keeps_its_bits(path, compression):
    values = {dtype.name: noise((64, 80), dtype) for dtype in DTYPES}
    with releases.enable_x64():
        on_devices = {dtype.name: put(values[dtype.name], sharded(["x"])) for dtype in JAX_DTYPES}
        sk.save(path, [values, on_devices], compression=compression)
        for part in sk.load(path, [values, on_devices]):
            for name, got in part.items():
                assert_bits(got, values[name])


def test_a_replicated_array_is_stored_once(path):
    value = noise((512, 512))
    report = sk.save(path, jax.device_put(value, sharded()), compression="none")
    assert value.nbytes == report.nbytes < size_of(path) < value.nbytes + 2000
    assert report.stored_bytes == report.written_bytes == size_of(path)


@pytest.mark.parametrize(("dtype", "ratio"), [(jnp.bfloat16, 0.68), (np.float32, 0.84)])
def test_the_float_codec_shrinks_weights(path, dtype, ratio):
    value = weights((1000, 1000), dtype)
    assert sk.save(path, value, compression="float").stored_bytes < ratio * value.nbytes
    assert_bits(sk.load(path), value)


def test_constant_arrays_take_no_room(path):
    tree = [np.zeros((2000, 2000), np.float32), np.full(3_000_000, -0.0)]
    assert sk.save(path, tree).stored_bytes < 10_000
    for got, want in zip(sk.load(path), tree, strict=True):
        assert_bits(got, want)


def test_layouts_are_read_and_given(path):
    value, sharding = weights((64, 48)), sharded(["x"])
    column_major = Format(Layout(major_to_minor=(1, 0)), sharding)
    array = jax.device_put(value, column_major)
    sk.save(path, array)
    assert_bits(sk.load(path), value)
    for like in (array, abstract(value, column_major)):
        got = sk.load(path, like)
        assert releases.major_to_minor(got) == (1, 0)
        assert_bits(got, value)
    assert releases.major_to_minor(sk.load(path, abstract(value, sharding))) == (0, 1)


def test_a_change_of_layout_keeps_the_payloads_of_nans(path):
    value = noise((512, 512), jnp.bfloat16)
    sk.save(path, value)
    got = sk.load(path, abstract(value, Format(Layout(major_to_minor=(1, 0)), sharded(["x"]))))
    assert_bits(got, value)


@pytest.mark.parametrize("kind", ["pinned_host", "device"])
def test_memory_kinds_are_read_and_given(path, kind):
    releases.need_pinned_memory()
    value = weights((64, 48))
    sk.save(path, jax.device_put(value, sharded(["x"]).with_memory_kind("pinned_host")))
    got = sk.load(path, abstract(value, sharded([None, "x"]).with_memory_kind(kind)))
    assert got.sharding.memory_kind == kind
    assert_bits(got, value)


def test_an_abstract_state_from_an_explicit_mesh_loads_on_that_mesh(path):
    mesh = jax.make_mesh((4, 2), ("x", "y"), axis_types=(AxisType.Explicit,) * 2)
    with releases.set_mesh(mesh):

        def init():
            w = releases.reshard(jnp.ones((8, 4)), jax.sharding.PartitionSpec("x", "y"))
            return w, jax.random.key(3), jnp.array(2.0)

        if jax.__version_info__ < (0, 10, 2) and jax.eval_shape(init)[0].sharding is None:
            pytest.skip("this JAX's eval_shape gives no shardings")
        state = init()
        sk.save(path, state)
        got = sk.load(path, jax.eval_shape(init))
        assert [jax.typeof(x) for x in got] == [jax.typeof(x) for x in state]
        assert float(jax.jit(lambda w, _, s: (w * s).sum())(*got)) == 64


def test_an_uncommitted_array_stays_free_to_join_any_mesh(path):
    state = {"count": jnp.int32(2), "w": jax.device_put(np.ones(8, np.float32), sharded(["x"]))}
    pinned = jax.device_put(1, releases.on_one_device(jax.devices()[5]))
    sk.save(path, [state, pinned])
    got, got_pinned = sk.load(path, [state, pinned])
    assert not got["count"].committed
    assert got_pinned.devices() == {jax.devices()[5]}
    assert float(jax.jit(lambda s: (s["w"] * s["count"]).sum())(got)) == 16


def test_sharding_applies_to_all_arrays_and_replicates_scalars(path):
    tree = {"w": weights((16, 4)), "step": np.array(3, np.int32), "name": "x" * 5000}
    sk.save(path, tree)
    target = sharded(["x"])
    for options in (
        {"sharding": target},
        {"sharding": jax.sharding.PartitionSpec("x"), "mesh": target.mesh},
    ):
        got = sk.load(path, **options)
        assert (got["w"].sharding, got["step"].sharding) == (target, sharded())
        assert got["name"] == tree["name"]
        assert_bits(got["w"], tree["w"])
    with pytest.raises(
        sk.MismatchError, match=r"cannot be sharded +w: \(16, 4\) .* x=8: each axis"
    ):
        sk.load(path, sharding=sharded([None, "x"]))
    with pytest.raises(sk.MismatchError, match="the spec has more entries"):
        sk.load(path, sharding=sharded([None, None, "x"]))
    with pytest.raises(sk.MismatchError, match="pass a `mesh`"):
        sk.load(path, sharding=jax.sharding.PartitionSpec("x"))


def test_replicas_that_share_a_host_buffer_survive_donation(path):
    value = weights((256, 256))
    sk.save(path, value)
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    assert_bits(step(step(sk.load(path, sharding=sharded()))), value + 1 + 1)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_prng_keys_keep_their_implementation(path, impl):
    keys = jax.device_put(jax.random.split(jax.random.key(1, impl=impl), 8), sharded(["x"]))
    sk.save(path, keys)
    other = sharded(["x"], (2,))
    for got in (sk.load(path, abstract(keys, other)), sk.load(path, sharding=other)):
        assert (got.dtype, got.shape) == (keys.dtype, keys.shape)
        assert got.sharding.is_equivalent_to(other, 1)
        assert_bits(jax.random.key_data(got), jax.random.key_data(keys))
    assert_bits(sk.load(path), jax.random.key_data(keys))
    wrong = jax.random.split(jax.random.key(1, impl="rbg" if impl != "rbg" else "unsafe_rbg"), 8)
    with pytest.raises(sk.MismatchError, match=f"stored key:{impl}"):
        sk.load(path, wrong)


def test_nothing_is_narrowed_silently_without_x64(path):
    sk.save(path, {"big": np.array([2**40 + 5]), "fine": np.array([1 + 2**-40])})
    with pytest.raises(sk.MismatchError, match=r"(?s)big: .*int64.*fine: .*jax_enable_x64"):
        sk.load(path, sharding=sharded())
    with pytest.raises(sk.MismatchError, match="1099511627781 does not fit int32"):
        sk.load(path, {"big": jnp.zeros(1, int)}, select="big")
    assert sk.load(path)["big"][0] == 2**40 + 5
    assert sk.load(path, select="fine", sharding=sharded(), dtype="float32")["fine"][0] == 1
