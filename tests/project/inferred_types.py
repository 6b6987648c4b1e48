"""What a user's type checker infers. This never runs: mypy checks it, in `make lint`."""

import dataclasses
from typing import Any, assert_type

import shardkeep as sk


@dataclasses.dataclass
class State:
    step: int


def loads_return_the_type_of_like(ckpt: sk.Checkpointer, like: State) -> None:
    assert_type(sk.load("final", like), State)
    assert_type(sk.load("final", like=like, missing="keep"), State)
    assert_type(ckpt.load(100, like), State)
    assert_type(ckpt.load(like=like), State)
    assert_type(ckpt.restore_or(like), tuple[State, int | None])
    assert_type(ckpt.restore_or(like, init=lambda: State(0)), tuple[State, int | None])
    assert_type(ckpt.restore_or(like=like), tuple[State, int | None])


def loads_without_like_return_anything(ckpt: sk.Checkpointer) -> None:
    assert_type(sk.load("final"), Any)
    assert_type(ckpt.load(100), Any)
