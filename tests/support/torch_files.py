"""Writes PyTorch's files without PyTorch: large ones, and those that it would never write.

A pickle is put together from the opcodes of its parts. `tests/pytorch/check_reading.py` checks that
`torch.load` reads what `save` writes.
"""

import pickle
import struct
import zipfile

import numpy as np

STORAGES = {"float32": "Float", "bfloat16": "BFloat16", "int16": "Short", "uint8": "Byte"}
STORAGES["complex64"] = "ComplexFloat"


def value(plain):
    return pickle.dumps(plain, protocol=2)[2:-1]


def name(module, attribute):
    return f"c{module}\n{attribute}\n".encode()


def group(*items):
    return b"(" + b"".join(items) + b"t"


def call(module, function, *arguments):
    return name(module, function) + group(*arguments) + b"R"


def mapping(**children):
    return b"}(" + b"".join(value(key) + child for key, child in children.items()) + b"u"


def tensor(shape, strides, offset=0, *, key="0", dtype="float32", count=0, flags=None, view=None):
    kind = name("torch", f"{STORAGES[dtype]}Storage")
    rest = map(value, (key, "cpu", count, *([view] if view else [])))
    storage = group(value("storage"), kind, *rest) + b"Q"
    hooks = call("collections", "OrderedDict")
    layout = map(value, (offset, shape, strides, False))
    more = [value(flags)] if flags else []
    return call("torch._utils", "_rebuild_tensor_v2", storage, *layout, hooks, *more)


def write(file, opcodes, storages=(), byteorder="little", compression=zipfile.ZIP_STORED):
    """The zip layout. The keys of `storages` count from 0."""
    members = {"data.pkl": b"\x80\2" + opcodes + b".", "byteorder": byteorder.encode()}
    members |= {f"data/{key}": content for key, content in enumerate(storages)}
    with open(file, "wb") as stream, zipfile.ZipFile(stream, "w") as archive:
        for path, content in (members | {"version": b"3\n"}).items():
            member = zipfile.ZipInfo(f"archive/{path}")
            # As in PyTorch, a field of padding aligns the content, after 20 bytes for ZIP64.
            padding = -(stream.tell() + 30 + len(member.filename) + 4 + 20) % 64
            member.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
            member.compress_type = compression
            with archive.open(member, "w", force_zip64=True) as opened:
                opened.write(content)
    return file


def write_old(file, opcodes, storages):
    """The older layout. The keys of `storages` count from 0."""
    keys = [str(key) for key in range(len(storages))]
    parts = [value(0x1950A86A20F9469CFC6C), value(1001), value({}), opcodes, value(keys)]
    pickles = [b"\x80\2" + part + b"." for part in parts]
    file.write_bytes(
        b"".join(pickles + [struct.pack("<q", s.size) + s.tobytes() for s in storages])
    )
    return file


def view_of(storage, array, key="0"):
    """The tensor for an `array` that lies within `storage`."""
    strides = tuple(stride // array.itemsize for stride in array.strides)
    offset = (array.ctypes.data - storage.ctypes.data) // array.itemsize
    return tensor(array.shape, strides, offset, key=key, dtype=array.dtype.name, count=storage.size)


def save(file, arrays):
    """A state dict of dense arrays, which keep their order in memory."""
    storages = [array.ravel("K") for array in arrays.values()]
    pairs = enumerate(zip(arrays.items(), storages, strict=True))
    tensors = {path: view_of(storage, array, str(key)) for key, ((path, array), storage) in pairs}
    return write(file, mapping(**tensors), [storage.view(np.uint8) for storage in storages])
