"""`Checkpointer`: the public calls on a run, and the assembly of the parts that serve them."""

import concurrent.futures
import enum
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from types import TracebackType
from typing import Any, Final, Literal, Self, TypeVar, Unpack, overload

from numpy.typing import DTypeLike

from shardkeep import _arguments, _unseen
from shardkeep._arguments import Path
from shardkeep._errors import MismatchError, PeerError, releasing_on_error
from shardkeep._load import api as load_api
from shardkeep._load.options import TreeOptions
from shardkeep._load.weight_map import WeightMap
from shardkeep._save.driver import SaveReport
from shardkeep._save.native import Options
from shardkeep._tiers.client import Client
from shardkeep._training import policies
from shardkeep._training.local.steps import LocalSteps
from shardkeep._training.loop import Loop
from shardkeep._training.manager import StepManager
from shardkeep._training.open_run import OpenRun
from shardkeep._training.policies import Policy
from shardkeep._training.preemption import Preemption
from shardkeep._training.saver import NewStep, Saver
from shardkeep._training.schedule import Intervals
from shardkeep._training.steps.folder import FolderPlace
from shardkeep._training.steps.ignored import Ignored
from shardkeep._training.steps.place import Place
from shardkeep._training.steps.tiered import TieredPlace

T = TypeVar("T")


class Inherit(enum.Enum):
    """The default of a keyword whose value is the `Checkpointer`'s own. None is a value too."""

    INHERIT = enum.auto()

    def __repr__(self) -> str:
        return "INHERIT"


INHERIT: Final = Inherit.INHERIT


class Checkpointer:
    """Keeps the steps of a training run in `directory/<step>`.

    In a `jax.distributed` job, all `processes` make the same calls with the same steps. One thread
    should use it: the main one, if SIGTERM is to be caught. A save runs in the background. If it
    fails, the next call raises its error, once.

    Args:
        directory: The run's folder, or with `tiers` its execution id.
        every: `maybe_save` saves the steps that are multiples of this.
        every_seconds: It also saves when this long has passed since the last save.
        max_overhead: It also saves as often as possible while blocking training for at most this
            fraction of the time. With none of these three and no `local`, it saves every step.
        keep: `Last`, `Best`, `Every`, `Within` or another `Policy`, or several: a step stays if any
            keeps it. The latest always stays, as does the last before a divergence. None keeps all.
        ignore: Globs of entries in `directory` that are not this run's steps, such as the weights
            that it starts from. A first start raises for any other weights there.
        incremental: Write only what changed since the previous step.
        tiers: Save and resume through the tier service: a `shardkeep.tiers.Client`, or its URL.
        local: A folder on each host's own storage, such as `/dev/shm/run`, for the newest step.
            Processes that share one count as one host.
        local_every: `maybe_save` saves the multiples of this to `local`. By default, every step.
        replicas: How many other hosts get a copy of each host's part of a local step.
        on_save: Called as `on_save(step, report)` after each commit, in every process, in the
            save's own thread. The next save waits for it, and the next call raises its error. For
            a step that goes only to `local`, `report.is_local` is true.
        handle_sigterm: Catch SIGTERM, to save before the job ends. False leaves the signal alone.
        overwrite: Replace a step that exists, and allow a step below the highest.
        metadata: Plain values to save with each step that is given none of its own.
        compression: "auto" compresses as far as saves time, and "float" as far as it can.
        base: An earlier checkpoint whose unchanged data the steps share.
        snapshot: With "device", a save copies what fits on the accelerators, and not to the host,
            before it returns.
        memory_limit: Bytes of working memory beyond the arrays themselves, for saves and loads.
        timeout: Seconds to wait for another process that makes no progress.
        processes: The indices of the processes that share this run. By default, all.
        storage_options: The endpoint, credentials and the like for `s3://`, `gs://` or `az://`.
        progress: Show a bar on standard error, for saves and loads.

    Raises:
        MismatchError: An argument is not valid.
        UnsupportedError: `directory` is a URL of an unknown kind.

    Example:
        ```python
        with sk.Checkpointer("run", every=100, keep=sk.Last(3)) as ckpt:
            state, last = ckpt.restore_or(jax.eval_shape(make_state), init=make_state)
            for step in range(0 if last is None else last + 1, 10_000):
                state = train_step(state)
                ckpt.maybe_save(step, state)
                if ckpt.preempted:
                    break
        ```
    """

    def __init__(
        self,
        directory: Path | int,
        *,
        every: int | None = None,
        every_seconds: float | None = None,
        max_overhead: float | None = None,
        keep: Policy | Iterable[Policy] | None = None,
        ignore: str | Iterable[str] | None = None,
        incremental: bool = False,
        tiers: Client | str | None = None,
        local: Path | None = None,
        local_every: int | None = None,
        replicas: int = 1,
        on_save: Callable[[int, SaveReport], object] | None = None,
        handle_sigterm: bool = True,
        overwrite: bool = False,
        metadata: Mapping[Any, Any] | None = None,
        compression: Literal["auto", "float", "none"] = "auto",
        base: Path | None = None,
        snapshot: Literal["host", "device"] = "host",
        memory_limit: int | None = None,
        timeout: float | None = 600,
        processes: Collection[int] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        progress: bool = False,
    ) -> None:
        intervals = Intervals(every, every_seconds, max_overhead).checked()
        replicas = _arguments.whole("replicas", replicas, 0)
        if local is None and (local_every is not None or replicas != 1):
            raise MismatchError("local_every and replicas need `local`, a folder on each host")
        if on_save is not None and not callable(on_save):
            raise MismatchError(f"on_save must be a function, not a {type(on_save).__name__}")
        self._options = Options.among(locals()).checked()
        place = _open_place(directory, tiers, storage_options, Ignored(ignore))
        run = OpenRun(place, self._options, on_save)
        local_steps = None if local is None else LocalSteps(run, local, local_every, replicas)
        self._saver = Saver(run, local_steps, policies.as_list(keep), incremental=incremental)
        self._manager = StepManager(run, self._saver)
        self._preemption = Preemption(handles_sigterm=handle_sigterm)
        self._loop = Loop(run, self._saver, intervals, self._preemption)

    @property
    def preempted(self) -> bool:
        """Whether the job was told to stop, and has saved for that. The loop should then end.

        After `close` it is also true if the signal came too late for any step to answer it. If a
        loop never reads this, it gets a warning, and the next SIGTERM is not caught.
        """
        return self._preemption.tell_loop()

    def should_save(self, step: int) -> bool:
        """Says whether a step is due. All processes get the same answer.

        Args:
            step: The number of the step that the loop has reached.

        Returns:
            Whether to call `save` for it.

        Raises:
            CheckpointError: An earlier save has failed.
            MismatchError: `step` is not a whole number from 0 up, or this is closed.
        """
        return self._loop.should_save(step)

    @releasing_on_error
    def maybe_save(
        self,
        step: int,
        tree: Any,
        metrics: Mapping[str, Any] | None = None,
        metadata: Mapping[Any, Any] | None = None,
    ) -> bool:
        """Calls `save` if the step is due. Otherwise it touches neither `tree` nor `metrics`.

        Args:
            step: The number of the step that the loop has reached.
            tree: What to save.
            metrics: Scalars by name, for `Best` and `metrics`.
            metadata: Plain values, which `describe` gives back.

        Returns:
            Whether it started a save.

        Raises:
            CheckpointError: As for `save`.
        """
        due = self.should_save(step)
        if due:
            self.save(step, tree, metrics, metadata)
        return due

    @releasing_on_error
    def save(
        self,
        step: int,
        tree: Any,
        metrics: Mapping[str, Any] | None = None,
        metadata: Mapping[Any, Any] | None = None,
    ) -> concurrent.futures.Future[SaveReport]:
        """Starts to save a step, due or not, once the previous save has ended.

        It returns once the values are safe from donation and mutation. After a preemption notice
        it also waits for the save, and sets `preempted`.

        With `local`, the step goes to `directory` unless `should_save` has just found it due by
        `local_every` alone. If it is a multiple of `local_every`, it goes to the hosts too.

        Args:
            step: The step's number.
            tree: Arrays, numbers, strings and bytes, in any containers.
            metrics: Scalars by name, for `Best` and `metrics`.
            metadata: Plain values, which `describe` gives back.

        Returns:
            The save's future, which is done once the step is durable and `on_save` has run. For a
            step that goes only to `local`, it is done once the copies are whole.

        Raises:
            AlreadyExistsError: The step exists, or a later one does. See `rollback` and `delete`.
            CheckpointError: The previous save has failed, or this one did after a preemption.
            UnsupportedError: A leaf cannot be stored.
            MismatchError: An argument is not valid, or this is closed.
        """
        return self._loop.save(NewStep(step, tree, metrics, metadata))

    def restore_or(
        self,
        like: T,
        init: Callable[[], T] | None = None,
        *,
        at: str | None = None,
        select: str | Sequence[str] | None = None,
        rename: Mapping[str, str] | None = None,
        mapping: WeightMap | None = None,
        dtype: DTypeLike | None = None,
        sharding: object = None,
        mesh: object = None,
        missing: Literal["error", "keep"] = "error",
        extra: Literal["error", "ignore"] = "error",
        resize: bool | str | Sequence[str] = False,
        casting: Literal["checked", "unsafe"] = "checked",
        absent_chunks: Literal["error", "fill"] = "error",
        broadcast: bool = False,
        memory_limit: int | Inherit | None = INHERIT,
        timeout: float | Inherit | None = INHERIT,
        storage_options: Mapping[str, Any] | None = None,
        progress: bool | Inherit = INHERIT,
    ) -> tuple[T, int | None]:
        """Resumes from the newest step that is whole, in `directory` or on the hosts.

        A damaged step is passed over with a warning, and renamed so that it can be saved again.
        One that has diverged is taken, with a warning that names the last finite step.
        The keywords are those of `shardkeep.load`, and are checked on a fresh run too. Those that
        the `Checkpointer` also has default to its values. Unlike `load`, it rounds no value to a
        dtype of `like`: only `dtype` asks for that.

        Args:
            like: Arrays or `jax.ShapeDtypeStruct`s, which give the result's form, as in `load`.
            init: Makes the state of a fresh run. With it `like` can be abstract, so that a resume
                never holds two states in memory. A resume uses it only for what the step lacks,
                with `missing="keep"` or `resize`, as `load` does.

        Returns:
            The step's tree and its number, or on a fresh run `(init(), None)`. Without `init`, a
            fresh run gets `(like, None)`.

        Raises:
            MismatchError: `like` does not fit the step, or an argument is not valid. Also if the
                run may have a later step that is out of reach, if it has saved and has no step
                left, or if a first start finds other weights in the folder.
            CorruptError: Every step is damaged, or the run's file `run.shardkeep` is.
            CheckpointError: An earlier save has failed, or this load did.

        Example:
            ```python
            state, last = ckpt.restore_or(jax.eval_shape(make_state), init=make_state)
            first_step = 0 if last is None else last + 1
            ```
        """
        options = self._load_options(locals() | {"is_resume": True})
        if (restored := self._manager.restore(like, options)) is not None:
            return restored.tree, restored.copy.number
        return (like if init is None else init()), None

    @overload
    def load(
        self,
        step: int | None = ...,
        like: None = ...,
        *,
        memory_limit: int | Inherit | None = ...,
        timeout: float | Inherit | None = ...,
        progress: bool | Inherit = ...,
        **options: Unpack[TreeOptions],
    ) -> Any: ...
    @overload
    def load(
        self,
        step: int | None = ...,
        like: T = ...,
        *,
        memory_limit: int | Inherit | None = ...,
        timeout: float | Inherit | None = ...,
        progress: bool | Inherit = ...,
        **options: Unpack[TreeOptions],
    ) -> T: ...
    def load(
        self,
        step: int | None = None,
        like: Any = None,
        *,
        at: str | None = None,
        select: str | Sequence[str] | None = None,
        rename: Mapping[str, str] | None = None,
        mapping: WeightMap | None = None,
        dtype: DTypeLike | None = None,
        sharding: object = None,
        mesh: object = None,
        missing: Literal["error", "keep"] = "error",
        extra: Literal["error", "ignore"] = "error",
        resize: bool | str | Sequence[str] = False,
        init: Callable[[], Any] | None = None,
        casting: Literal["checked", "unsafe"] = "checked",
        absent_chunks: Literal["error", "fill"] = "error",
        broadcast: bool = False,
        memory_limit: int | Inherit | None = INHERIT,
        timeout: float | Inherit | None = INHERIT,
        storage_options: Mapping[str, Any] | None = None,
        progress: bool | Inherit = INHERIT,
    ) -> Any:
        """Loads one step, once a pending save has ended. It never falls back to an earlier one.

        The keywords are those of `shardkeep.load`. Those that the `Checkpointer` also has default
        to its values.

        Args:
            step: The step's number, or None for the latest. If that is deleted during the load,
                as by another job's retention, the load starts again on the new latest.
            like: Arrays or `jax.ShapeDtypeStruct`s, which give the result's form.

        Returns:
            A tree of the type of `like`, with the stored values.

        Raises:
            NotFoundError: There is no such step.
            CheckpointError: An earlier save has failed, or as for `shardkeep.load`.

        Example:
            ```python
            params = sk.Checkpointer("run").load(400, at="params")
            ```
        """
        options = self._load_options(locals())
        step = None if step is None else _arguments.whole("step", step, 0)
        return self._manager.load(step, like, options)

    def _load_options(self, arguments: Mapping[str, Any]) -> load_api.Options:
        """The keywords among a method's `arguments`, with this object's values for `INHERIT`."""
        inherited = (name for name, value in arguments.items() if value is INHERIT)
        own = {name: getattr(self._options, name) for name in inherited}
        return load_api.Options.among({**arguments, **own})

    def steps(self) -> list[int]:
        """Lists the run, once pending saves and deletions have ended.

        Returns:
            The numbers of the committed steps, ascending.

        Raises:
            CheckpointError: An earlier save has failed, or the run cannot be listed.
        """
        return self._manager.steps()

    def latest_step(self, *, finite: bool = False) -> int | None:
        """Finds the step that a restart would try first, once a pending save has ended.

        Args:
            finite: Leave out the steps that have diverged. A step has if a leaf has a NaN or an
                infinity, and had none in the last step that had not diverged.

        Returns:
            The highest committed step, or None if there is none.

        Raises:
            CheckpointError: An earlier save has failed, or the run cannot be listed.
        """
        return self._manager.latest_finite_step() if finite else self._manager.latest_step()

    def metrics(self, step: int) -> dict[str, Any]:
        """Reads a step's metrics, both saved and added, once a pending save has ended.

        Args:
            step: The step's number.

        Returns:
            Python values by name.

        Raises:
            NotFoundError: There is no such step.
            CheckpointError: An earlier save has failed, or the step cannot be read.
        """
        return self._manager.metrics(_arguments.whole("step", step, 0))

    def add_metrics(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Adds metrics to a committed step: durably, and all or none. Any process of any job may.

        They replace earlier values of the same names. `metrics`, `best_step` and `describe` see
        them at once, and retention does after the run's next save.

        Args:
            step: The step's number.
            metrics: Scalars by name.

        Raises:
            NotFoundError: There is no such step.
            UnsupportedError: A value is not a scalar, or another library wrote the step.
            CheckpointError: The step's own save has failed, or the storage did.
        """
        self._manager.add_metrics(_arguments.whole("step", step, 0), metrics)

    def best_step(self, metric: str, mode: Literal["min", "max"] = "min") -> int | None:
        """Finds the step that `Best` would rank first, once pending saves and deletions have ended.

        Args:
            metric: The name of a metric, saved or added.
            mode: "min" if lower values are better, or else "max".

        Returns:
            The step's number, or None if no step has a value for the metric other than NaN.

        Raises:
            MismatchError: `mode` is neither of the two.
            CheckpointError: An earlier save has failed, or the run cannot be listed.
        """
        return self._manager.best_step(metric, _arguments.choice("mode", mode, "min", "max"))

    def follow(self, after: int | None = None, timeout: float | None = None) -> Iterator[int]:
        """Yields the run's steps as they are committed: each once, in ascending order.

        Retention spares a step while the loop's body runs for it, unless this process dies or may
        not write to the run. A step that is deleted before its turn is left out. In a job, all
        `processes` run the loop, and get the same steps.

        Args:
            after: Leave out this step and those below it. By default, start with the lowest.
            timeout: End after this many seconds without a new step. None waits for ever.

        Returns:
            An iterator of step numbers.

        Raises:
            MismatchError: An argument is not valid.
            CheckpointError: The run cannot be listed.

        Example:
            ```python
            run = sk.Checkpointer("run")
            for step in run.follow(timeout=3600):
                params = run.load(step, like=abstract_params, at="params")
                run.add_metrics(step, {"val_loss": evaluate(params)})
            ```
        """
        after = -1 if after is None else _arguments.whole("after", after, 0)
        return self._manager.follow(after, 0 if timeout == 0 else _arguments.seconds(timeout))

    def delete(self, step: int) -> None:
        """Deletes a step, held or not, once pending saves and deletions have ended.

        A kill leaves the step whole or gone. Files in its folder that are not Shardkeep's stay. In
        a job, all `processes` call this.

        Args:
            step: The step's number.

        Raises:
            NotFoundError: There is no such step.
            UnsupportedError: Another library wrote the step.
            CheckpointError: An earlier save has failed, or the storage did.
        """
        self._manager.delete(_arguments.whole("step", step, 0))

    def rollback(self, step: int) -> None:
        """Deletes all steps above this one, as `delete` does, so that a restart resumes from it.

        The highest goes last. So after a kill a restart resumes where it would have before, and the
        call can be made again. Later local steps, however, stop counting at once.

        Args:
            step: The step that is to be the latest.

        Raises:
            NotFoundError: There is no such step. Nothing is deleted.
            CorruptError: The step's root is damaged. Nothing is deleted.
            UnsupportedError: Another library wrote one of the later steps. Nothing is deleted.
            CheckpointError: An earlier save has failed, or the storage did.

        Example:
            ```python
            ckpt.rollback(400)
            state, last = ckpt.restore_or(state)  # last is 400
            ```
        """
        self._manager.rollback(_arguments.whole("step", step, 0))

    def wait(self) -> None:
        """Waits for pending saves and deletions.

        Raises:
            CheckpointError: A save has failed.
        """
        self._saver.wait()

    def close(self) -> None:
        """Waits, and gives SIGTERM back. The steps can still be listed and loaded afterwards.

        Raises:
            CheckpointError: A save has failed. So has the last local one, if no other save has
                made up for it.
        """
        try:
            self._saver.close()
        finally:
            self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, PeerError):
            # A pending save needs that process too, and could wait for it until JAX ends the job.
            self._saver.abandon(error)
            self._loop.close()
            return
        try:
            self.close()
        except Exception as failure:
            if error is None or (isinstance(error, SystemExit) and error.code in (None, 0)):
                raise
            # A failure in the background has been logged, and must not hide the loop's own error.
            _unseen.note_swallowed(failure)


def _open_place(
    directory: Path | int,
    tiers: Client | str | None,
    options: Mapping[str, Any] | None,
    ignored: Ignored,
) -> Place:
    if tiers is not None:
        return TieredPlace(tiers, directory, options, ignored)
    if isinstance(directory, int):
        raise MismatchError(f"{directory} is no folder. For an execution id, pass `tiers` too.")
    return FolderPlace(_arguments.location(directory, options), ignored)
