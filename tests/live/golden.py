"""The golden folder of live weights. `python -m tests.live.golden FOLDER` writes a new one."""

import sys

import numpy as np

import shardkeep as sk
from tests.support.golden import trained


def tree(version):
    """Version 10 is full. The next has sparse changes, and the last replaces a whole tile."""
    return trained(1 if version == 10 else 2) | {
        "head": np.arange(8, dtype=np.int16) * (1 if version < 12 else 77),
        "step": version,
    }


if __name__ == "__main__":
    with sk.Publisher(sys.argv[1]) as out:
        for number in (10, 11, 12):
            out.publish(number, tree(number))
