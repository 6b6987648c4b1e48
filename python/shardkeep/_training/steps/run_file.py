"""The file in a run's `directory` that says whether it has saved, and which local steps count.

A job that goes on from below a lost local step must keep that step from coming back, but not before
it has a successor. So it begins a new epoch before its first save, and disowns the later steps of
earlier epochs once that save has committed.
"""

import threading
import time

from shardkeep import _engine, _threads
from shardkeep._arguments import Location
from shardkeep._errors import AlreadyExistsError, CheckpointError, CorruptError, StorageError, log
from shardkeep._training.steps import advice

# How often a job notes its newest local step, and so learns whether someone else has deleted steps.
_SECONDS_BETWEEN_NOTES = 60.0


def read(directory: Location) -> _engine.RunFile | None:
    """None if the run has no file."""
    try:
        return _engine.RunFile.read(directory)
    except CorruptError as error:
        raise CorruptError(f"{error}\n  {advice.for_unknown_local_steps(directory)}") from None


def ensure(directory: Location) -> _engine.RunFile | None:
    """Makes the run's folder and its file, unless they exist. None if that fails."""
    try:
        return _engine.RunFile.ensure(directory)
    except StorageError as error:
        # The first save will say so, and an evaluator need not be able to write.
        log.info("The run file could not be created: %s", error)
        return None


class RunRecord:
    """The run file as the primary process keeps it up to date while it saves.

    A cached copy keeps a slow `directory` out of the way of local saves. The threads of a save to
    `directory` and of a local save may call this at once.
    """

    def __init__(self, directory: Location) -> None:
        self._directory = directory
        # Whether this job saves local steps.
        self.has_hosts = False
        # The job goes on from below this step, though hosts may have it or later ones. Those are
        # disowned at the job's next commit, so a job that saves nothing changes nothing.
        self.abandoned_from: int | None = None
        # The epoch that has been begun for the saves that take their place.
        self._successors_epoch: int | None = None
        # Whether the job is known not to be saving below a local step.
        self._has_checked = False
        # Whether it has resumed from a step, of which the file may not know.
        self._has_resumed = False

        # Held while the file is changed.
        self._lock = threading.Lock()
        self._file: _engine.RunFile | None = None
        self._is_ready = False
        self._update: _threads.Future[None] | None = None
        # Held while an update starts or decides to end. It is reentrant because an update for which
        # no thread can start runs in the caller's.
        self._update_lock = threading.RLock()
        # This job's last commits, and the local one that it has last noted.
        self._durable_step = -1
        self._local_name: str | None = None
        self._noted_name: str | None = None
        self._next_note = 0.0

    def reload(self) -> _engine.RunFile | None:
        """Reads the file again. No local save may be under way."""
        self.flush()
        with self._lock:
            self._is_ready = False
            self._file = None
            self._file = read(self._directory)
            return self._file

    def create(self) -> _engine.RunFile | None:
        """For a start from scratch. The first local save then needs nothing of `directory`."""
        self._file = ensure(self._directory)
        return self._file

    def forget_file(self) -> None:
        """Drops the cached file before a deletion, which changes it."""
        self.flush()
        self._is_ready = False
        self._file = None
        self._durable_step = -1
        self._local_name = None
        self._noted_name = None

    def forget_resume(self) -> None:
        """Forgets all about the last resume, since the next one may pick another step."""
        self.forget_file()
        self.abandoned_from = None
        self._successors_epoch = None
        self._has_checked = False
        self._has_resumed = False

    def note_resume(self, step: int | None) -> None:
        """After a resume, which has judged the local steps."""
        self._has_checked = True
        self._has_resumed = step is not None

    def abandon(self, first: int) -> None:
        """Has the next commit take the place of the local steps from `first` up."""
        if self.abandoned_from is None or first < self.abandoned_from:
            self.abandoned_from = first
        self._successors_epoch = None
        self._is_ready = False

    def begin_save(self, step: int, *, overwrite: bool) -> _engine.RunFile:
        """Before a save writes anything. Returns the file after which to name a local step."""
        # A local save must not wait for the lock, which a slow write of the file may hold.
        if (file := self._file) is not None and self._is_ready:
            return file
        with self._lock:
            # The other save of this step, local or not, may have done all this meanwhile.
            if (file := self._file) is not None and self._is_ready:
                return file
            file = file or read(self._directory)
            self._judge_later_steps(file, step, overwrite=overwrite)
            if self._has_resumed and (file is None or not file.has_saved):
                file = _engine.RunFile.note_saved(self._directory)
            if self.abandoned_from is not None and self._successors_epoch is None:
                file = _engine.RunFile.begin_epoch(self._directory)
                self._successors_epoch = file.epoch
            elif file is None or not file.is_at_home(self._directory):
                file = _engine.RunFile.ensure(self._directory)
            self._file = file
            self._is_ready = True
            return file

    def note_durable_commit(self, step: int) -> None:
        self.disown_abandoned_steps()
        self._durable_step = step
        if (file := self._file) is None or not file.has_saved:
            try:
                with self._lock:
                    self._file = _engine.RunFile.note_saved(self._directory)
            except CheckpointError as error:
                log.warning("Step %d could not be noted in the run file: %s", step, error)
        self._update_if_due()

    def note_local_commit(self, name: str) -> None:
        """Returns at once, and notes the step in the background if that is due."""
        self._local_name = name
        self._update_if_due()

    def disown_abandoned_steps(self) -> None:
        """Follows a commit. Its error must fail the save, or a restart may take an old step."""
        if self._successors_epoch is None:
            return
        with self._lock:
            first = self.abandoned_from
            epoch = self._successors_epoch
            if first is not None and epoch is not None:
                self._file = _engine.RunFile.abandon(self._directory, first, epoch)
                self.abandoned_from = None
                self._successors_epoch = None
                self._local_name = None
                self._noted_name = None

    def flush(self) -> None:
        """Notes the last local step now. No local save may be under way."""
        if (update := self._update) is not None:
            update.wait()
        if self._local_name != self._noted_name:
            self._note()

    def _judge_later_steps(
        self, file: _engine.RunFile | None, step: int, *, overwrite: bool
    ) -> None:
        """Raises if hosts have a step above this one, or else has its commit take their place."""
        newest = None if file is None else file.newest_local_step
        has_local_steps = file is not None and file.has_local_steps
        if has_local_steps and not self._has_checked:
            if overwrite:
                self.abandon(step)
            elif newest is not None and newest > step:
                raise AlreadyExistsError(advice.for_step_below(step, f"local step {newest}"))
        self._has_checked = True
        if not self.has_hosts and not has_local_steps:
            self.abandoned_from = None
        if file is None or not self._has_resumed or self.abandoned_from is not None:
            return
        # Once the newest has been deleted, the file cannot say what a host that is away has.
        is_newest_deleted = file.epoch > 0 and newest is None
        # A copy must not take what its original goes on to save.
        if is_newest_deleted or (has_local_steps and not file.is_at_home(self._directory)):
            self.abandon(step)

    def _is_due(self) -> bool:
        # Each is read once, since another thread may change them.
        newest = self._local_name
        noted = self._noted_name
        if newest is None or newest == noted:
            return False
        if noted is None or time.monotonic() >= self._next_note:
            return True
        # A job without `local` must be able to tell that the hosts are ahead of `directory`.
        return _step_of(noted) <= self._durable_step < _step_of(newest)

    def _update_if_due(self) -> None:
        def is_still_due() -> bool:
            with self._update_lock:
                if self._is_due():
                    return True
                # A commit from now on must start an update, though this thread has yet to end.
                self._update = None
                return False

        def update() -> None:
            while is_still_due() and self._note():
                pass

        with self._update_lock:
            if (self._update is None or self._update.done()) and self._is_due():
                self._update = _threads.submit(update, "shardkeep-run-file")

    def _note(self) -> bool:
        """Returns whether the file could be written."""
        with self._lock:
            if (name := self._local_name) is None:
                return True
            try:
                self._file = _engine.RunFile.note_local_step(self._directory, name)
            except CheckpointError as error:
                log.warning("The run's directory could not be told of its local steps: %s", error)
                return False
            self._noted_name = name
            is_noted = self._file is not None and self._file.admits(name)
            self._next_note = time.monotonic() + (_SECONDS_BETWEEN_NOTES if is_noted else 0)
            return True


def _step_of(local_name: str) -> int:
    return _engine.parse_local_name(local_name).step
