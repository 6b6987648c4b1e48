"""Random rules with their sources, and the targets that einops and NumPy make of those."""

import dataclasses
import itertools
import math

import einops
import numpy as np

import shardkeep as sk
from tests.support.oracle import noise


@dataclasses.dataclass
class Case:
    rule: sk.MapRule
    sources: dict
    targets: dict


def random_case(seed, dtype, prefix=""):
    """A rule that may stack, unstack, join, split, merge and permute, all at once."""
    random = np.random.default_rng(seed)
    axes = list("abcde"[: random.integers(1, 6)])
    lengths = {axis: int(random.choice([1, 2, 3, 4, 8, 9, 20])) for axis in axes}
    while math.prod(lengths.values()) > 30_000:
        lengths[max(lengths, key=lengths.get)] //= 2
    short = [axis for axis in axes if lengths[axis] <= 4]
    stacked = [axis for axis in short if random.random() < 0.3]
    unstacked = [axis for axis in short if axis not in stacked and random.random() < 0.3]
    free = [axis for axis in axes if axis not in stacked + unstacked and lengths[axis] >= 3]
    join = free[0] if free and random.random() < 0.5 else None
    parts = [1, lengths[join] - 1] if join else None
    sources_are_listed, targets_are_listed = [(True, False), (False, True), (True, True)][seed % 3]

    whole = noise(tuple(lengths.values()), dtype, seed)
    ends = []
    for name, numbers, is_listed in [
        (f"{prefix}old", stacked, sources_are_listed),
        (f"{prefix}new", unstacked, targets_are_listed),
    ]:
        groups = _random_groups(random, axes)
        tail = "".join(f".{{{axis}}}" for axis in numbers)
        names = [f"{name}_x{tail}", f"{name}_y{tail}"] if join and is_listed else [name + tail]
        pieces = np.split(whole, parts[:1], axes.index(join)) if len(names) > 1 else [whole]
        leaves = {}
        for template, piece in zip(names, pieces, strict=True):
            leaves |= _leaves(template, piece, axes, groups, numbers)
        ends.append((names if len(names) > 1 else names[0], _spell(groups), leaves))
    (source, left, sources), (target, right, targets) = ends
    sizes = {axis: length for axis, length in lengths.items() if axis != join}
    rule = sk.MapRule(source, target, f"{left} -> {right}", sizes=sizes, join=join, parts=parts)
    return Case(rule, sources, targets)


def _random_groups(random, axes):
    groups = []
    for axis in map(str, random.permutation(axes)):
        if groups and random.random() < 0.4:
            groups[-1].append(axis)
        else:
            groups.append([axis])
    if random.random() < 0.2:
        groups.insert(random.integers(len(groups) + 1), [])
    return groups


def _spell(groups):
    return " ".join(group[0] if len(group) == 1 else f"({' '.join(group)})" for group in groups)


def _leaves(template, piece, axes, groups, numbers):
    inner = " ".join(axis for axis in axes if axis not in numbers)
    kept = [[axis for axis in group if axis not in numbers] for group in groups]
    kept = [rest for rest, group in zip(kept, groups, strict=True) if rest or not group]
    leaves = {}
    for index in itertools.product(*(range(piece.shape[axes.index(axis)]) for axis in numbers)):
        at = dict(zip(numbers, index, strict=True))
        one = piece[(*(at.get(axis, slice(None)) for axis in axes), ...)]
        leaves[template.format(**at)] = np.array(
            einops.rearrange(one, f"{inner} -> {_spell(kept)}"), order="C"
        )
    return leaves


def random_model(seeds, dtypes):
    """A mapping of many such rules, with all their sources and all their targets."""
    cases = [random_case(seed, dtypes[seed % len(dtypes)], f"r{seed}_") for seed in seeds]
    sources = {name: leaf for case in cases for name, leaf in case.sources.items()}
    targets = {name: leaf for case in cases for name, leaf in case.targets.items()}
    return sk.WeightMap([case.rule for case in cases]), sources, targets
