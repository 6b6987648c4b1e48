"""Writes the files of `tests/data/pytorch` into the folder that is its argument.

`tests/formats/test_read_pytorch.py` builds the same values with NumPy.
"""

import argparse
import collections
import json
import sys
from pathlib import Path

import numpy as np
import torch

DTYPES = """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64
    complex32 bcomplex32 complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2
    float8_e5m2fnuz float8_e8m0fnu""".split()  # noqa: SIM905


class AttributeDict(dict):
    """As the class in which Lightning keeps hyperparameters."""


class Tagged(torch.Tensor):
    pass


def count(*shape):
    return torch.arange(np.prod(shape), dtype=torch.float32).reshape(shape)


def dtypes():
    def tensor(dtype):
        raw = torch.arange(6 * dtype.itemsize) % (2 if dtype is torch.bool else 256)
        return raw.to(torch.uint8).view(dtype).reshape(2, 3)

    return {name: tensor(getattr(torch, name)) for name in DTYPES}


def views():
    base = count(8, 6)
    waves = torch.complex(count(2, 3), count(2, 3) + 1)
    noted = count(3)
    noted.note = "an attribute"
    return {
        "base": base,
        "tied": base,
        "transposed": base.T,
        "rows": base[2:5],
        "sliced": base[1::2, 1:5:3],
        "element": base[3, 4],
        "empty": base[8:],
        "overlapping": base.flatten().unfold(0, 5, 2),
        "expanded": base[:, 2:3].expand(2, 8, 4),
        "channels_last": count(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        "conjugate": waves.conj(),
        "negative": waves.clone().conj().imag,
        "parameter": torch.nn.Parameter(count(4)),
        "noted": noted,
    }


def training():
    """With the keys of a Lightning checkpoint."""
    model = torch.nn.Linear(3, 2)
    model.load_state_dict({"weight": count(2, 3), "bias": count(2)})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.5)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [30, 80])
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    return {
        "epoch": 3,
        "state_dict": model.state_dict(),
        "optimizer_states": [optimizer.state_dict()],
        "lr_schedulers": [schedule.state_dict()],
        "hyper_parameters": AttributeDict(width=2, name="é"),
        "values": {
            "plain": [None, True, -1, 255, 65535, -(2**31), 2**40, -(2**70), 0.1, 1 - 2j],
            "bytes": (b"", b"\0\xff"),
            "size": torch.Size([2, 3]),
            "counts": collections.defaultdict(int, {(1, "a"): 2}),
            "best": np.float64(0.25),
            "seen": np.int32(7),
            "mean": np.arange(6, dtype=np.float32).reshape(2, 3),
            "columns": np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3)),
        },
    }


def objects():
    loop = [1]
    loop.append(loop)
    return {
        "args": argparse.Namespace(rate=0.1, mean=count(5)),
        "module": torch.nn.Linear(2, 2),
        "sparse": torch.eye(2).to_sparse(),
        "quantised": torch.quantize_per_tensor(count(3), 0.5, 0, torch.qint32),
        "meta": torch.empty(2, device="meta"),
        "packed": torch.zeros(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
        "subclass": count(2).as_subclass(Tagged),
        "negated": torch._neg_view(torch.arange(2)),
        "dtype": torch.float16,
        "set": {1},
        "keyed": {torch.float16: 1},
        "texts": np.array(["a"]),
        "surrogate": "\udce9",
        "loop": loop,
        "model": {"w": count(2, 3)},
    }


def in_parts(folder):
    folder.mkdir(exist_ok=True)
    files = {"a.weight": "pytorch_model-00001-of-00002.bin"}
    files["b.weight"] = "pytorch_model-00002-of-00002.bin"
    torch.save({"a.weight": count(2, 3)}, folder / files["a.weight"])
    torch.save({"b.weight": count(2, 3).T}, folder / files["b.weight"], **OLD)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}) + "\n")


OLD = {"_use_new_zipfile_serialization": False}


def main(folder):
    torch.manual_seed(0)
    # The older layout would hold the module's source code, and the path of its file.
    torch.serialization.get_source_lines_and_file = lambda _: ([], 0, "")
    for build in dtypes, views, training, objects:
        torch.save(build(), folder / f"{build.__name__}.pt")
        torch.save(build(), folder / f"{build.__name__}.old.pt", **OLD)
    for protocol in 3, 4, 5:
        torch.save(training(), folder / f"training.{protocol}.pt", pickle_protocol=protocol)
    in_parts(folder / "parts")
    torch.serialization.set_crc32_options(False)
    torch.save({"w": count(2, 3)}, folder / "no_checksums.pt")


main(Path(sys.argv[1]))
