"""The messages of rounds arrive with the types that they had, and as nothing else."""

import json

import pytest

import shardkeep as sk
from shardkeep._distributed import messages
from shardkeep._records import Casting, View


@pytest.mark.parametrize(
    "message",
    [
        None,
        [True, 2**80, -0.0, float("inf"), "\udc80"],
        (b"", [b"\0\xff", (1,)]),
        {1: {"bytes": 0}, ("a", 2): frozenset({3}), None: {4}},
        [Casting.EXACT, View("params", ["*"], [("a", "b")], None)],
    ],
)
def test_a_message_arrives_as_it_was_sent(message):
    assert repr(messages.decode(messages.encode(message))) == repr(message)


def test_other_objects_are_not_sent():
    with pytest.raises(TypeError, match="a range cannot be sent"):
        messages.encode([range(3)])


@pytest.mark.parametrize("name", ["signal:Signals", "shardkeep._errors:log", "shardkeep._new:Step"])
def test_an_unknown_type_is_refused(name):
    with pytest.raises(sk.MismatchError, match="same version"):
        messages.decode(messages._pack([json.dumps({name: 2}).encode()]))
