"""Stand-ins for the client of JAX's coordinator, and processes of a job that are only objects."""

import contextlib
import threading

import pytest

from shardkeep._distributed import calls
from shardkeep._distributed.group import ProcessGroup
from shardkeep._distributed.kv_store import Coordinator
from shardkeep._distributed.operation import Operation


class MemoryClient:
    """The coordinator's key-value store, in a dict."""

    def __init__(self):
        self.values, self._changed = {}, threading.Condition()

    def key_value_set_bytes(self, key, value, allow_overwrite=False):
        with self._changed:
            if key in self.values and not allow_overwrite:
                raise RuntimeError(f"ALREADY_EXISTS: {key}")
            self.values[key] = value
            self._changed.notify_all()

    def key_value_try_get_bytes(self, key):
        if (value := self.values.get(key)) is None:
            raise RuntimeError(f"NOT_FOUND: {key}")
        return value

    def blocking_key_value_get_bytes(self, key, milliseconds):
        with self._changed:
            self._changed.wait_for(lambda: key in self.values)
            return self.values[key]

    def key_value_dir_get_bytes(self, folder):
        with self._changed:
            return [item for item in self.values.items() if item[0].startswith(folder)]

    def key_value_increment(self, key, increment):
        with self._changed:
            total = int(self.values.get(key, 0)) + increment
            self.key_value_set_bytes(key, b"%d" % total, True)
            return total

    def key_value_delete(self, folder):
        with self._changed:
            for key, _ in self.key_value_dir_get_bytes(folder):
                del self.values[key]


class Watched:
    """A client that logs each request's method and key. `rule(method, key, send)` answers it."""

    def __init__(self, client, rule=lambda method, key, send: send()):
        self._client, self._rule, self.log = client, rule, []

    def __getattr__(self, method):
        send = getattr(self._client, method)

        def request(key, *arguments, **options):
            self.log.append((method, key))
            return self._rule(method, key, lambda: send(key, *arguments, **options))

        return request


@contextlib.contextmanager
def watching(**options):
    """In a job: has this process's requests go through a `Watched` client, and yields its log."""
    from jax._src.distributed import global_state

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(global_state, "client", Watched(global_state.client, **options))
        yield global_state.client.log


class SimulatedProcess:
    """What one process of a job keeps, so that one interpreter can play many."""

    def __init__(self, client, rank, processes):
        self.group = ProcessGroup(range(processes), rank, is_whole_job=True)
        member = calls.Member(Coordinator(client, "loopback", 0), rank)
        self._series = member.series("simulation", self.group)

    def next_call(self, subject=""):
        return self._series.next_call(calls.Signature("here", subject))

    def operation(self, subject="", **options):
        return Operation("call", self.group, call=self.next_call(subject), **options)
