"""Saves seeded random trees in both layouts, and notes what `torch.load` makes of each file.

Its arguments are a folder and a count of trees. Files that are there already are loaded too.
Beside each `NAME.pt` it leaves `NAME.pkl`, in which a tensor is a slice of dtype, shape and bytes.
"""

import collections
import math
import pickle
import random
import sys
from pathlib import Path

import numpy as np
import torch

# `torch.load` cannot read the others in the older layout.
OLD_DTYPES = """bool int8 int16 int32 int64 uint8 float16 bfloat16 float32 float64 complex64
    complex128""".split()  # noqa: SIM905
NEW_DTYPES = """uint16 uint32 uint64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz
    float8_e8m0fnu""".split()  # noqa: SIM905


class Trees:
    def __init__(self, seed, dtypes):
        self.random = random.Random(seed)
        self.dtypes = [getattr(torch, name) for name in dtypes]
        self.tensors = []

    def fresh(self):
        dtype = self.random.choice(self.dtypes)
        shape = [self.random.choice([1, 2, 3, 5, 17]) for _ in range(self.random.randrange(5))]
        if self.random.random() < 0.05:
            shape = self.random.choice([[701, 1103], [3, 67, 61, 59], [0, 4], [1_300_001]])
        if dtype.is_complex:
            return torch.randn(shape, dtype=dtype)
        end = 2 if dtype is torch.bool else 256
        raw = torch.randint(end, [math.prod(shape) + 1, dtype.itemsize], dtype=torch.uint8)
        return raw.view(dtype)[1:].clone().reshape(shape)

    def view(self, tensor):
        pick = self.random
        if tensor.ndim == 0 or tensor.numel() == 0:
            return tensor[None]
        axis = pick.randrange(tensor.ndim)
        start = pick.randrange(tensor.shape[axis])
        match pick.randrange(6):
            case 0:
                return tensor.permute(pick.sample(range(tensor.ndim), tensor.ndim))
            case 1:
                return tensor[(slice(None),) * axis + (slice(start, None, pick.randint(1, 3)),)]
            case 2:
                return tensor.select(axis, start)
            case 3:
                return tensor.unfold(axis, min(3, tensor.shape[axis]), pick.randint(1, 2))
            case 4:
                shape = list(tensor.shape)
                return tensor.unsqueeze(axis).expand(*shape[:axis], 2, *shape[axis:])
            case _:
                return torch._neg_view(tensor.conj()) if tensor.is_complex() else tensor

    def tensor(self):
        is_shared = self.tensors and self.random.random() < 0.4
        tensor = self.random.choice(self.tensors) if is_shared else self.fresh()
        self.tensors.append(tensor)
        for _ in range(self.random.randrange(4)):
            tensor = self.view(tensor)
        if self.random.random() < 0.2:
            return tensor.conj() if tensor.is_complex() else torch.nn.Parameter(tensor, False)
        return tensor

    def value(self):
        pick = self.random
        number = pick.getrandbits(pick.choice([7, 16, 31, 63, 64, 3000])) * pick.choice([1, -1])
        plain = [None, False, number, pick.random(), "é" * pick.randrange(300), pick.randbytes(9)]
        arrays = [np.float32(pick.random()), np.arange(6).reshape(2, 3).T, torch.Size([4, 5])]
        return pick.choice(plain + arrays)

    def tree(self, depth=0):
        pick = self.random
        if depth > pick.randrange(4):
            return self.tensor() if pick.random() < 0.7 else self.value()
        children = [self.tree(depth + 1) for _ in range(pick.randrange(depth == 0, 6))]
        kind = pick.choice([list, tuple, dict, collections.OrderedDict])
        if kind in (list, tuple):
            return kind(children)
        return kind((pick.choice([i, f"k.{i}", (i, "x")]), x) for i, x in enumerate(children))


def without_torch(tree):
    if isinstance(tree, torch.Tensor):
        dense = torch.empty(tree.numel(), dtype=tree.dtype)
        dense.view(tree.shape).copy_(tree.detach())
        raw = dense.view(torch.uint8).numpy().tobytes() if tree.numel() else b""
        return slice(str(tree.dtype).removeprefix("torch."), tuple(tree.shape), raw)
    if isinstance(tree, dict):
        return {key: without_torch(child) for key, child in tree.items()}
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(map(without_torch, tree))
    return tree


def main(folder, count):
    for seed in range(count):
        torch.manual_seed(seed)
        is_zip = seed % 2 == 0
        tree = Trees(seed, OLD_DTYPES + NEW_DTYPES * is_zip).tree()
        options = {"pickle_protocol": 2 + seed // 2 % 4, "_use_new_zipfile_serialization": is_zip}
        torch.save(tree, folder / f"{seed}.pt", **options)
    for file in folder.glob("*.pt"):
        loaded = torch.load(file, weights_only=False)
        file.with_suffix(".pkl").write_bytes(pickle.dumps(without_torch(loaded)))
    torch.jit.script(torch.nn.Linear(2, 2)).save(folder / "script.pth")


main(Path(sys.argv[1]), int(sys.argv[2]))
