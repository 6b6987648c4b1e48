"""The private names at which tests of saves and runs inject faults and delays.

Tests use public calls wherever one can do. For the rest, a rename in the package changes only this
file. Each name is looked up when it is used, so a stale one fails only the tests that need it.
"""

import contextlib
import pkgutil
import sys
import threading
import time
import types
from unittest import mock


class Seam:
    """A private function or value. Its methods return patches, for a `with` or to `start()`."""

    def __init__(self, owner, name):
        self._owner = f"shardkeep.{owner}"
        self._name = name

    def get(self):
        return getattr(pkgutil.resolve_name(self._owner), self._name)

    def set(self, value):
        return mock.patch.object(pkgutil.resolve_name(self._owner), self._name, value)

    def wrap(self, wrapper):
        """Calls `wrapper` in place of the function, with the function as its first argument."""
        function = self.get()
        return self.set(lambda *arguments, **keywords: wrapper(function, *arguments, **keywords))

    def before(self, action):
        """Calls `action`, without arguments, before each call of the function."""

        def wrapper(function, *arguments, **keywords):
            action()
            return function(*arguments, **keywords)

        return self.wrap(wrapper)


# Any save. `JOB_WORK` is all that its own thread does.
JOB_RUN = Seam("_save.job:Job", "run")
JOB_WORK = Seam("_save.job:Job", "_work_and_leave")
SECONDS_TO_LEAVE = Seam("_save.destination", "_SECONDS_TO_LEAVE")
FEED = Seam("_save.snapshot", "feed")
WAIT_FOR_ROOM = Seam("_save.feeds:Feeds", "wait_below")

# A save in Shardkeep's format. None of these applies to a local step.
BEGIN = Seam("_save.handshake", "begin")
WRITE = Seam("_save.native:FolderDestination", "write")
COMMIT = Seam("_save.native:FolderDestination", "commit")
DISCARD = Seam("_save.native:FolderDestination", "abort")

# A save in Orbax's format.
ORBAX_PREPARE = Seam("orbax._write.destination:OrbaxDestination", "plan")
ORBAX_WRITE = Seam("orbax._write.destination:OrbaxDestination", "write")
ORBAX_CHECK_FINISHED = Seam("orbax._entries", "check_finished")

# The save of a local step.
LOCAL_FETCH = Seam("_training.local.save:HostsDestination", "_fetch_copies")
LOCAL_DISCARD = Seam("_training.local.save:HostsDestination", "abort")
DIRECTORY_HASH = Seam("_training.local.roster", "directory_hash")
SECONDS_TO_LINGER = Seam("_distributed.rounds", "_LINGER_SECONDS")
SECONDS_BETWEEN_NOTES = Seam("_training.steps.run_file", "_SECONDS_BETWEEN_NOTES")

# A run in a folder.
IS_TAKEN = Seam("_engine", "is_taken")
TIDY = Seam("_training.steps.folder:FolderPlace", "tidy")
DELETE_STEP = Seam("_training.steps.folder:FolderPlace", "delete")
PLAN_ROLLBACK = Seam("_training.steps.folder:FolderPlace", "plan_rollback")
READ_SUMMARIES = Seam("_training.steps.summaries:Summaries", "read")
AGREE_ON_CAUSE = Seam("_training.resume", "_agree_on_cause")
LOAD_STEP = Seam("_training.manager:StepManager", "load")
RESTORE_STEP = Seam("_training.manager:StepManager", "restore")
HAS_ANSWERED_SIGTERM = Seam("_training.preemption:Preemption", "has_answered_sigterm")

# A load. `OPEN` gets the checkpoint's path first, and `LOAD` comes after it.
OPEN = Seam("_load.opening", "read")
LOAD = Seam("_load.api", "_load")


class Gate:
    """Holds up the calls of a seam's function until it is opened, and lists their arguments."""

    def __init__(self, seam):
        self.reached = threading.Event()
        self.opened = threading.Event()
        self.calls = []
        self._patch = seam.wrap(self._hold)

    def _hold(self, function, *arguments, **keywords):
        self.calls.append(arguments)
        self.reached.set()
        assert self.opened.wait(60)
        return function(*arguments, **keywords)

    def __enter__(self):
        self._patch.start()
        return self

    def __exit__(self, *_):
        self.opened.set()
        self._patch.stop()


@contextlib.contextmanager
def training_clock(monotonic):
    """Lets `monotonic` tell the time to a `Checkpointer`'s schedule, but not to its saves."""
    clock = types.SimpleNamespace(**vars(time) | {"monotonic": monotonic})
    with contextlib.ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("shardkeep._training") and hasattr(module, "time"):
                stack.enter_context(mock.patch.object(module, "time", clock))
        yield


@contextlib.contextmanager
def failing_in_turn(*, is_last):
    """Around a step's load that fails: the last process raises only once the others have."""
    from shardkeep.multihost import sync_global_processes

    def agree_and_wait(agree, operation, error):
        cause = agree(operation, error)
        if is_last:
            sync_global_processes("failed")
            operation.look_for_failure()
        return cause

    with AGREE_ON_CAUSE.wrap(agree_and_wait):
        yield
    if not is_last:
        sync_global_processes("failed")


def leave_local_files():
    """A patch under which a failed local save removes nothing, as if its process were killed."""
    return LOCAL_DISCARD.set(lambda destination: destination._save.abort())


def predict_deletions(directory, keep, saved, after_listing):
    """What a process other than the primary expects to go, and whether it is sure of that."""
    from shardkeep import _arguments
    from shardkeep._training.expiry import Expiry
    from shardkeep._training.steps.folder import FolderPlace

    place = FolderPlace(_arguments.location(directory))
    listed = place.steps()
    after_listing()
    return Expiry(place, keep, failures=None).predict(listed, saved)


def pretend_sigterm(ckpt):
    """A real signal would reach JAX too, whose notice outlasts the test."""
    ckpt._preemption._on_signal()


def has_voted(ckpt):
    """Whether the processes have picked a step at which to save, or to raise an error."""
    return bool(ckpt._loop._schedule._due)


def replace_vote(ckpt, cast):
    ckpt._loop._schedule._voter._cast = cast


def hosts_of(ckpt):
    """The hosts' `roster`, the run's `record`, and whether this process `is_serving`."""
    return ckpt._saver.local.hosts


def pending_operation(checkpointer):
    """The operation of the save that a training checkpointer of Orbax's v1 has started."""
    return checkpointer._run._pending._save.operation
