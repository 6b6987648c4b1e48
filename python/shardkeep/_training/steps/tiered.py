"""A run whose steps are in the care of the tier service."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from shardkeep import _arguments, _engine
from shardkeep._arguments import Location
from shardkeep._errors import CorruptError, MismatchError, NotFoundError, StorageError, log
from shardkeep._records import Finding
from shardkeep._tiers import evaluators
from shardkeep._tiers.client import Client, Listing, Step, execution_name, search
from shardkeep._training.steps import findings
from shardkeep._training.steps.ignored import Ignored
from shardkeep._training.steps.place import Deletion, SavedStep, StepCopy, refuse_foreign
from shardkeep._training.steps.summaries import Summaries

_NOT_SAVED = ("reserved", "deleting", "setting_aside")


class _Deletion(NamedTuple):
    place: str
    nbytes: int
    run: Callable[[], None]


class TieredPlace:
    """A `Place` that asks the service where each step is. `options` reach the durable tier."""

    def __init__(
        self,
        service: Client | str,
        execution_id: Any,
        options: Mapping[str, Any] | None,
        ignored: Ignored,
    ) -> None:
        self._ignored = ignored
        self._client = service if isinstance(service, Client) else Client(service)
        self._id = execution_name(execution_id)
        self.name = f"execution {self._id}"
        self._options = options
        # Steps whose fast copy is damaged.
        self._unfit_bases: set[int] = set()
        # What else the durable tier held when `copies` listed the steps.
        self._findings: list[Finding] = []

    def with_storage_options(self, options: Mapping[str, Any]) -> Self:
        other = type(self)(self._client, self._id, options, self._ignored)
        other._unfit_bases = self._unfit_bases
        return other

    def steps(self) -> list[SavedStep]:
        saved = self._saved().values()
        return [self._saved_step(found) for found in saved if found.delete_after is None]

    def step_above(self, step: int) -> int | None:
        return max((saved.number for saved in self.steps() if saved.number > step), default=None)

    def check_resume(self, step: int | None) -> list[str]:
        if step is None:
            findings.check_first_start(self.name, self._findings)
        return findings.check_later(self.name, step, self._findings)

    def note_resume(self, step: int | None) -> None:
        """The service keeps the record of an execution."""

    def begin(self, step: int, *, overwrite: bool) -> None:
        """`reserve` has told the service."""

    def reserve(self, step: int) -> Location:
        self._ignored.refuse_step(step)
        self._unfit_bases.discard(step)
        return self._locate(self._client.resolve(self._id, step))

    def finalize(self, step: int) -> None:
        self._client.finalize(self._id, step)

    def base(self, step: int) -> Location | None:
        found = self._saved().get(step)
        if found is None or found.state not in ("copying", "durable") or step in self._unfit_bases:
            return None
        return self._locate(found.path)

    def copies(self) -> list[StepCopy]:
        listing = self._search()
        for found in listing.steps:
            # A job may have been killed between its save and its call to finalize.
            if found.state == "reserved":
                with contextlib.suppress(MismatchError, NotFoundError):
                    self.finalize(found.step)
        copies = []
        # Also those that retention has let go, which stay for the day that the fast tier is lost.
        for step, found in reversed(self._saved().items()):
            if found.delete_after is None or found.durable_path:
                copies.append(StepCopy(step))
            if found.durable_path not in (None, found.path):
                copies.append(StepCopy(step, is_spare=True))
        if listing.outage:
            if not copies:
                raise StorageError(
                    f"{self.name} may have steps, so it does not start from scratch:"
                    f" {listing.outage}"
                )
            log.warning("Going on with the steps that are known, since %s", listing.outage)
        if not copies and listing.not_fresh and not listing.findings:
            raise MismatchError(listing.not_fresh)
        others = (Finding(**fields) for fields in listing.findings)
        self._findings = [finding for finding in others if finding.name not in self._ignored]
        return copies

    @contextlib.contextmanager
    def reading(self, copy: StepCopy) -> Iterator[Location]:
        step = copy.number
        with self._client.lease(self._id, step) as path:
            if copy.is_spare:
                self._unfit_bases.add(step)
                found = self._saved().get(step)
                path = (found and found.durable_path) or path
            try:
                yield self._locate(path)
            except (CorruptError, NotFoundError) as error:
                found = self._saved().get(step)
                # A step in a tier that is not mounted looks deleted, and may well be whole.
                is_durable_copy = found is not None and path == found.durable_path
                if is_durable_copy and (outage := search(self._client, self._id).outage):
                    raise StorageError(
                        f"step {step} of {self.name} is out of reach, since {outage}"
                    ) from None
                if isinstance(error, NotFoundError) and found and found.state == "damaged":
                    raise CorruptError(found.error) from None
                raise

    def set_aside(self, step: int) -> str | None:
        with self._client.lease(self._id, self._find(step).step) as leased:
            path = self._locate(leased)
            if _engine.entry_at(path).is_foreign:
                return None
        self._client.delete(self._id, step, keep_files=True)
        return f"{path}.damaged"

    def tidy(self, written: Collection[int]) -> list[SavedStep]:
        # The service removes debris itself, when a reservation expires.
        return self.steps()

    def delete(
        self, step: int, save_id: str, *, successor: int, revision: str | None
    ) -> int | None:
        # A follower adds its metrics before it lets go, so the hold is looked at first.
        if (found := self._saved().get(step)) is None or found.held:
            return None
        # If the step is saved anew after this look, finalizing it calls the deletion off.
        summaries = Summaries(self, skips_unreachable=True)
        records = summaries.read([self._saved_step(found)], side_files=revision is not None)
        if any(record.save_id != save_id for record in records):
            return None
        revisions = [record.side_files.revision for record in records if record.side_files]
        if revision is not None and revision not in revisions:
            return None
        return found.bytes if evaluators.retire(self._client, self._id, step, successor) else None

    def plan_deletion(self, step: int) -> Deletion:
        return self._plan(self._find(step))

    def plan_rollback(self, step: int, ignored: Collection[int]) -> Sequence[Deletion]:
        # A step that the service learnt of only later would be the one that a restart resumes.
        known = [found for found in self._search().steps if found.step not in ignored]
        kept = self._saved().get(step)
        if kept is None or kept.delete_after is not None or step in ignored:
            raise NotFoundError(f"{self.name} has no step {step} to roll back to")
        # The later steps may be the only good ones, so this one must at least open.
        with self.reading(StepCopy(step)) as path:
            _engine.Source(path)
        later = [found for found in known if found.step > step]
        return [self._plan(found) for found in later if str(found.step) not in self._ignored]

    def abandon_local_steps(self, first: int) -> None:
        """An execution has none."""

    def disown_local_steps(self, first: int, last: int | None, *, leaves_none: bool) -> None:
        """An execution has none."""

    def hold(self, step: SavedStep) -> Callable[[], None] | None:
        return evaluators.hold(self._client, self._id, step.number)

    def add_metrics(self, step: int, metrics: dict[str, Any]) -> None:
        evaluators.add_metrics(self._client, self._id, self._find(step).step, metrics)

    def _plan(self, found: Step) -> Deletion:
        """The service may get there first, if retention has let the step go or its save died."""

        def run() -> None:
            with contextlib.suppress(NotFoundError):
                self._client.delete(self._id, found.step)

        name = f"step {found.step} of {self.name}"
        # A step that has moved, or whose tier is not mounted, must not pass for an empty folder.
        with (
            contextlib.suppress(CorruptError, NotFoundError),
            self.reading(StepCopy(found.step)) as path,
        ):
            if not _engine.entry_at(path).was_saved:
                raise NotFoundError(f"{name} has no checkpoint")
            refuse_foreign(path, "delete it")
        return _Deletion(name, found.bytes, run)

    def _saved_step(self, found: Step) -> SavedStep:
        path = self._locate(found.path)
        return SavedStep(found.step, path, is_deletable=True, is_held=found.held, may_move=True)

    def _search(self) -> Listing:
        listing = search(self._client, self._id)
        if not listing.is_complete:
            problems = "; ".join(self._client.health()["problems"])
            raise StorageError(f"the tier service may not know all steps yet: {problems}")
        return listing

    def _find(self, step: int) -> Step:
        """The step as it is now. It may be evicted at any time."""
        if (found := self._saved().get(step)) is None:
            raise NotFoundError(f"{self.name} has no step {step}")
        return found

    def _saved(self) -> dict[int, Step]:
        found = self._client.steps(self._id)
        return {
            step.step: step
            for step in found
            if step.state not in _NOT_SAVED and str(step.step) not in self._ignored
        }

    def _locate(self, path: str) -> Location:
        return _arguments.location(path, None if path.startswith("/") else self._options)
