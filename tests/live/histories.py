"""Weights whose every version a test can compute again, and looks at a publisher's folder."""

import json
import time

import ml_dtypes
import numpy as np

from tests.support.oracle import assert_bits, weights

SHAPES = {"embed": (640, 1024), "layers": (4, 64, 96), "norm": (96,)}


def nudged(array, share=0.01, seed=0):
    """A copy in which a random `share` of the elements have moved up or down by one step."""
    rng = np.random.default_rng(seed)
    words = array.copy().reshape(-1).view(f"i{array.itemsize}")
    chosen = rng.choice(words.size, round(share * words.size), replace=False)
    words[chosen] += rng.choice([-1, 1], chosen.size).astype(words.dtype)
    return words.view(array.dtype).reshape(array.shape)


class History:
    """`history[n]` is version n. Histories with another `branch` share only version 0."""

    def __init__(self, branch=0, share=0.01, shapes=SHAPES):
        self._branch, self._share = branch, share
        first = {name: weights(shape, ml_dtypes.bfloat16) for name, shape in shapes.items()}
        self._versions = [first]

    def __getitem__(self, number):
        while len(self._versions) <= number:
            seed = [self._branch, len(self._versions)]
            last = self._versions[-1]
            self._versions.append({k: nudged(x, self._share, seed) for k, x in last.items()})
        return self._versions[number]


def assert_weights(got, want):
    assert got.keys() == want.keys()
    for name in want:
        assert_bits(got[name], want[name])


def publish(out, history, numbers):
    return [out.publish(number, history[number]).result() for number in numbers]


def records(folder):
    """By version number, the file and the `weights` of its last record."""
    found = {}
    for file in sorted(folder.glob("0*.record")):
        if version := json.loads(file.read_bytes().split(b"\n", 1)[1])["weights"]:
            found[version["number"]] = file, version
    return found


def parts(folder, number):
    return sorted((folder / "patches").glob(f"*-{records(folder)[number][1]['id']}-*"))


def full(folder, number):
    """The checkpoint of a version, once it is whole."""
    file, version = records(folder)[number]
    checkpoint = folder / f"{file.stem}-{version['id']}.full"
    eventually((checkpoint / "root.shardkeep").exists)
    return checkpoint


def kinds(folder):
    return {
        n: "patch" if version["patch"] else "full" for n, (_, version) in records(folder).items()
    }


def eventually(is_true):
    deadline = time.monotonic() + 120
    while not is_true():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def follow_until(feed, params, number):
    """Updates without waiting, until this very version has come."""
    state = [params, None]

    def has_come():
        state[:] = feed.update(state[0])
        return state[1] == number

    eventually(has_come)
    return state[0]
