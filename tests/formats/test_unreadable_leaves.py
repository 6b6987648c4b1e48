"""One leaf that cannot be read is listed, and does not keep the others from loading."""

import json
import subprocess
import sys

import numpy as np
import pytest
import tensorstore as ts

import shardkeep as sk
from tests.support.oracle import assert_same

pytestmark = [pytest.mark.engine, pytest.mark.processes]


W = np.arange(6, dtype=np.float32)


def zarr_group(folder):
    spec = {"driver": "zarr", "kvstore": f"file://{folder}/w/"}
    ts.open(spec, create=True, shape=W.shape, dtype=W.dtype).result().write(W).result()
    (folder / "odd").mkdir()
    fields = json.loads((folder / "w/.zarray").read_text())
    fields |= {"dtype": "<U1", "shape": [4], "fill_value": ""}
    (folder / "odd/.zarray").write_text(json.dumps(fields))
    return folder, "<U1"


def safetensors_file(folder):
    header = {
        "odd": {"dtype": "F4", "shape": [4], "data_offsets": [0, 2]},
        "w": {"dtype": "F32", "shape": [6], "data_offsets": [2, 26]},
    }
    text = json.dumps(header).encode()
    file = folder / "model.safetensors"
    file.write_bytes(len(text).to_bytes(8, "little") + text + b"ab" + W.tobytes())
    return file, "F4"


def npz_file(folder):
    np.savez(folder / "p.npz", odd=np.array(list("abcd")), w=W)
    return folder / "p.npz", "<U1"


@pytest.mark.parametrize("write", [zarr_group, safetensors_file, npz_file])
def test_it_is_listed_refused_by_name_and_passed_over(tmp_path, tmp_path_factory, write):
    path, dtype = write(tmp_path)
    listed = [(leaf.name, leaf.shape, leaf.dtype) for leaf in sk.describe(path).leaves]
    assert listed == [("odd", (4,), np.void), ("w", (6,), np.float32)]
    assert sk.describe(path).nbytes == W.nbytes
    command = [sys.executable, "-m", "shardkeep", "show", "--stats", path]
    assert "unreadable[4]" in subprocess.check_output(command, text=True)
    with pytest.warns(RuntimeWarning, match=f"odd has the dtype.*{dtype}.*not checked"):
        sk.verify(path)

    out = tmp_path_factory.mktemp("converted") / "out"
    refusal = f"(?s)odd has the dtype.*{dtype}.*Pass select="
    for like in (None, {"odd": np.zeros(4, np.uint8), "w": W}, {"odd": 0, "w": W}):
        with pytest.raises(sk.UnsupportedError, match=refusal):
            sk.load(path, like)
    with pytest.raises(sk.UnsupportedError, match=refusal):
        sk.convert(path, out)
    assert not out.exists()

    assert_same(sk.load(path, select="w"), {"w": W})
    assert_same(sk.load(path, {"w": W * 0}, extra="ignore"), {"w": W})
    sk.convert(path, out, select="w")
    assert_same(sk.load(out), {"w": W})
