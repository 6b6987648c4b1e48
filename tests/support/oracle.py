"""Test data, and comparisons by type and bits that owe nothing to Shardkeep."""

import math
import struct

import ml_dtypes
import numpy as np

NUMPY_DTYPES = """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64
    complex64 complex128""".split()  # noqa: SIM905
ML_DTYPES = [
    name
    for name in ml_dtypes.__all__
    if name.startswith(("int", "uint", "float", "bfloat", "complex", "bcomplex"))
]
DTYPES = [np.dtype(getattr(ml_dtypes, name, name)) for name in NUMPY_DTYPES + ML_DTYPES]


def width(dtype):
    """The bits of an element that count."""
    if dtype.kind == "b":
        return 1
    if dtype.itemsize > 1:
        return 8 * dtype.itemsize
    return (ml_dtypes.iinfo if "int" in dtype.name else ml_dtypes.finfo)(dtype).bits


def noise(shape, dtype=np.float32, seed=0):
    """Random bit patterns, NaNs of all kinds among them."""
    dtype = np.dtype(dtype)
    count = math.prod(shape) * dtype.itemsize
    raw = np.random.default_rng(seed).integers(0, 1 << min(8, width(dtype)), count, np.uint8)
    return raw.view(dtype).reshape(shape)


def weights(shape, dtype=np.float32, seed=0):
    return (np.random.default_rng(seed).standard_normal(shape, np.float32) * 0.02).astype(dtype)


def scatter(array, share, seed=0):
    """A copy in which a random `share` of the elements have a low bit flipped, and their sign."""
    words = array.copy().reshape(-1).view(np.uint8).reshape(array.size, -1)
    chosen = np.random.default_rng(seed).choice(array.size, round(share * array.size), False)
    words[chosen, 0] ^= 1
    words[chosen, -1] ^= 0x80
    return words.view(array.dtype).reshape(array.shape)


def sharded(spec=(), shape=(8,), names=("x", "y", "z"), **options):
    import jax

    devices = np.array(jax.devices()[: math.prod(shape)]).reshape(shape)
    return jax.NamedSharding(
        jax.sharding.Mesh(devices, names[: len(shape)], **options),
        jax.sharding.PartitionSpec(*spec),
    )


def abstract(array, sharding):
    import jax

    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)


def assert_bits(got, want):
    """Also holds each of a JAX array's shards against its part of `want`."""
    want = np.asarray(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    shards = getattr(got, "addressable_shards", None)
    for index, data in [(..., got)] if shards is None else [(s.index, s.data) for s in shards]:
        is_equal = np.asarray(data).tobytes() == want[index].tobytes()
        assert is_equal, f"other bits at {index}"


def assert_same(got, want):
    """Containers, key types and order, leaf types and bits."""
    assert type(got) is type(want)
    if isinstance(want, dict):
        assert_same(list(got.items()), list(want.items()))
    elif isinstance(want, list | tuple):
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    elif hasattr(want, "dtype"):
        assert_bits(got, want)
    elif isinstance(want, float | complex):
        assert struct.pack("dd", got.real, got.imag) == struct.pack("dd", want.real, want.imag)
    else:
        assert got == want


def flip(file, byte, bit=0):
    with open(file, "r+b") as stream:
        stream.seek(byte)
        old = stream.read(1)[0]
        stream.seek(byte)
        stream.write(bytes([old ^ (1 << bit)]))


def largest_pack(folder):
    return max(folder.glob("*.pack"), key=lambda file: file.stat().st_size)


def size_of(folder):
    return sum(file.stat().st_size for file in folder.iterdir())
