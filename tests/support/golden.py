"""What the golden checkpoints hold. Every later version must open them, so they never change.

`python -m tests.support.golden FOLDER` writes one with two processes, for a new format version.
With `--local` it writes a run's directory and two hosts' local folders. With `--run` it writes
those of one host, which also has a step that was rolled back.
"""

import shutil
import sys
from pathlib import Path

import ml_dtypes
import numpy as np

import shardkeep as sk
from tests.support.oracle import DTYPES, width

METADATA = {"note": "golden", 1: (2.5, None)}
METRICS = {"loss": 0.25, "diverged": float("inf")}
DTYPE_NAMES = """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64
    complex64 complex128 bfloat16 bcomplex32 complex32 float4_e2m1fn float6_e2m3fn float6_e3m2fn
    float8_e3m4 float8_e4m3 float8_e4m3b11fnuz float8_e4m3fn float8_e4m3fnuz float8_e5m2
    float8_e5m2fnuz float8_e5m3fnu float8_e8m0fnu int1 int2 int4 uint1 uint2 uint4"""


def pattern(dtype):
    raw = (np.arange(6 * dtype.itemsize) * 37 + 11) % (1 << min(8, width(dtype)))
    return raw.astype(np.uint8).view(dtype).reshape(2, 3)


def plain():
    """The tree as `load` gives it without `like`."""
    by_name = {dtype.name: dtype for dtype in DTYPES}
    tiled = np.zeros((700, 900), np.float32)
    tiled[350:], tiled[:350, 450:] = 1, 2
    return {
        "dtypes": {name: pattern(by_name[name]) for name in DTYPE_NAMES.split()},
        "planes": [(np.arange(600) % 97 / 64 - 0.5).astype(t) for t in ("f2", "f4", "f8")],
        "tiled": tiled,
        "sharded": np.arange(48, dtype=np.int32).reshape(4, 12),
        "values": (True, -3, 2**100, -0.0, float("-inf"), 1 + 2j, "é", b"\xff", None, [], {}),
        "keys": {1: 0, "1": 1, 1.5: 2, None: 3, (1, "a"): 4, b"k": 5, False: 6},
        "long": ["ab" * 3000, b"cd" * 3000],
        "scalar": np.float32(2),
        "empty": np.zeros((0, 3)),
        "weak": np.array(1.5, np.float32),
        "key": np.array([0, 7], np.uint32),
        "function": None,
        "own": [{"at": 0, "order": np.arange(1)}, {"at": 10, "order": np.arange(2)}],
    }


def trained(step):
    """Steps 1 and 2, from version 2 on: floats with a few outliers, and then sparse changes."""
    count = 2107
    ramp = (np.arange(count) * 7919 % 1999 - 999) / 4096
    tree = {
        "bfloat16": ramp.astype(ml_dtypes.bfloat16),
        "float16": ramp.astype(np.float16),
        "float32": (ramp / 3).astype(np.float32),
        "int64": np.arange(600, dtype=np.int64) ** 5,
        "uint8": (np.arange(2 * count) % 251).astype(np.uint8),
    }
    if step == 2:
        for array in tree.values():
            array[[0, 1, 300, -1]] = [1, 0, 100, 2]
    return tree


def write(rank, folder):
    import jax

    from tests.support.jobs import spread

    tree = plain()
    tree["sharded"] = spread(tree["sharded"], ["x", "y"], (2, 2))
    tree |= {"weak": jax.numpy.asarray(1.5), "key": jax.random.key(7), "function": len}
    tree["own"] = sk.PerProcess(tree["own"][rank])
    with sk.Checkpointer(folder, compression="float") as ckpt:
        ckpt.save(0, tree, metrics=METRICS, metadata=METADATA)
    sk.save(folder / "1", trained(1))
    sk.save(folder / "2", trained(2), base=folder / "1")


def write_local(rank, folder):
    from tests.support.jobs import spread

    tree = spread(plain()["sharded"], ["x"])
    with sk.Checkpointer(folder / "run", local=folder / f"host{rank}", local_every=2) as ckpt:
        ckpt.maybe_save(4, tree)
        ckpt.delete(4)
        ckpt.maybe_save(6, tree, metrics={"loss": 0.25})


def counted(step):
    return {"step": step, "w": np.arange(6, dtype=np.int32) * step}


def write_run(folder):
    """Step 10 is in the directory, and step 12 on the host. Its step 14 no longer counts."""
    host = folder / "host"
    with sk.Checkpointer(folder / "run", every=10, local=host, local_every=2, replicas=0) as ckpt:
        for step in (10, 14):
            ckpt.maybe_save(step, counted(step))
        ckpt.wait()
        shutil.copytree(host, folder / "away")
        ckpt.rollback(10)
        ckpt.maybe_save(12, counted(12))
    shutil.copytree(folder / "away", host, dirs_exist_ok=True)
    shutil.rmtree(folder / "away")


if __name__ == "__main__" and "--run" in sys.argv:
    write_run(Path(sys.argv[1]).resolve())
elif __name__ == "__main__":
    from tests.support import golden
    from tests.support.jobs import Job

    with Job(2) as job:
        job.run(
            golden.write_local if "--local" in sys.argv else golden.write,
            Path(sys.argv[1]).resolve(),
        )
