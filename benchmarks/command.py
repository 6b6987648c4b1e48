"""Times the `shardkeep` command, start-up included, on a checkpoint of each format."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

import shardkeep as sk

FORMATS = ["shardkeep", "orbax", "safetensors"]


def seconds(*words):
    began = time.perf_counter()
    command = [sys.executable, "-m", "shardkeep", *words]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--leaves", type=int, default=1000)
    parser.add_argument("--mib", type=int, default=1024, help="in all leaves together")
    parser.add_argument("--dir", help="where to write")
    arguments = parser.parse_args()
    length = (arguments.mib << 18) // arguments.leaves
    random = np.random.default_rng(0)
    tree = {f"w{i}": random.standard_normal(length, np.float32) for i in range(arguments.leaves)}
    with tempfile.TemporaryDirectory(dir=arguments.dir) as folder:
        sk.save(f"{folder}/source", tree)
        print(f"{'seconds':12}{'convert to':>12}{'show':>12}{'show --stats':>14}{'diff':>12}")
        for name in FORMATS:
            source = f"{folder}/source"
            target = f"{folder}/{name}"
            convert = seconds("convert", source, target, "--to", name)
            show = statistics.median(seconds("show", target) for _ in range(5))
            stats = seconds("show", target, "--stats")
            diff = seconds("diff", source, target)
            print(f"{name:12}{convert:12.2f}{show:12.2f}{stats:14.2f}{diff:12.2f}")


if __name__ == "__main__":
    main()
