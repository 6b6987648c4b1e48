"""Our reads of PyTorch's files equal those of `torch.load`."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import shardkeep as sk
from tests.pytorch import oracle
from tests.support import torch_files
from tests.support.oracle import assert_same, noise

TREES = 240
WRITTEN = {"w": noise((5, 3), ml_dtypes.bfloat16), "t": noise((5, 3)).T}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trees")
    torch_files.save(folder / "ours.pt", WRITTEN)
    base = noise((5, 3), np.complex64)
    opcodes = torch_files.view_of(base, base.T)
    torch_files.write(folder / "big-endian.pt", opcodes, [base.byteswap().tobytes()], "big")
    oracle.run("write_trees.py", folder, TREES)
    return folder


def as_numpy(tree):
    if isinstance(tree, slice):
        dtype = getattr(ml_dtypes, tree.start, tree.start)
        return np.frombuffer(tree.step, dtype).reshape(tree.stop)
    if isinstance(tree, dict):
        return {key: as_numpy(child) for key, child in tree.items()}
    return type(tree)(map(as_numpy, tree)) if isinstance(tree, list | tuple) else tree


def loaded_by_torch(folder, name):
    return as_numpy(pickle.loads((folder / f"{name}.pkl").read_bytes()))


@pytest.mark.parametrize("name", [*range(TREES), "big-endian"])
def test_a_load_equals_torch_load(folder, name):
    assert_same(sk.load(folder / f"{name}.pt"), loaded_by_torch(folder, name))


def test_torch_reads_what_the_tests_and_the_benchmark_write(folder):
    assert_same(loaded_by_torch(folder, "ours"), WRITTEN)


def test_torchscript_is_named(folder):
    with pytest.raises(sk.UnsupportedError, match="TorchScript"):
        sk.load(folder / "script.pth")
