"""Offers a resume the local steps beside those in `directory`, and says what was lost."""

import contextlib
from collections.abc import Iterator

from shardkeep import _engine, _threads
from shardkeep._arguments import Location
from shardkeep._load.opening import Opened
from shardkeep._training.local.hosts import Hosts
from shardkeep._training.local.survey import SpreadStep, Survey
from shardkeep._training.resume import Restored
from shardkeep._training.steps.folder import FolderPlace
from shardkeep._training.steps.place import StepCopy


class AllCopies:
    """What one resume may choose from. Set `survey` before `resume.restore` gets this."""

    def __init__(self, hosts: Hosts, place: FolderPlace, *, is_primary: bool) -> None:
        self._hosts, self._place = hosts, place
        self.survey = Survey([], expects_steps=False, has_earlier_run=False)
        self._opened: _engine.SpreadStep | None = None
        # The first listing of `directory` runs during the survey.
        self._listing = _threads.submit(place.steps, "shardkeep-list") if is_primary else None

    @property
    def name(self) -> str:
        return self._place.name

    def copies(self) -> list[StepCopy]:
        listing, self._listing = self._listing, None
        saved = self._place.steps() if listing is None else listing.result()
        durable, numbers = [StepCopy(s.number) for s in saved], {s.number for s in saved}
        local = [
            StepCopy(step.number, local_name=step.name, is_in_directory=step.number in numbers)
            for step in self.survey.steps
            if (self._stands_for_durable(step) if step.number in numbers else step.is_whole)
        ]
        # With neither, the place must say whether the run is a fresh one.
        return sorted(local + durable, key=lambda copy: -copy.number) or self._place.copies()

    @contextlib.contextmanager
    def reading(self, copy: StepCopy) -> Iterator[Location]:
        if copy.local_name is None:
            with self._place.reading(copy) as path:
                yield path
        else:
            self._opened = self._hosts.open(self.step_of(copy), self._place.location)
            yield Opened(self._opened.source())

    def set_aside(self, step: int) -> str | None:
        return self._place.set_aside(step)

    def step_of(self, copy: StepCopy) -> SpreadStep:
        return next(step for step in self.survey.steps if step.name == copy.local_name)

    def damage_found(self, step: SpreadStep) -> list[tuple[int, int]]:
        """Each share of the step last read in which this process found damage, with its host."""
        assert self._opened is not None
        order = self._hosts.roster.nearest_first
        return [(share, order(step.holders[share])[n]) for share, n in self._opened.damaged()]

    def loss(self, restored: Restored | None) -> str | None:
        """What to warn of, if a local step that was committed could not be read from the hosts."""
        newest, run = next(iter(self.survey.steps), None), _engine.printable(self.name)
        if newest is None and self.survey.expects_steps:
            cause = f"No host has a local step of {run}, though the run has saved some"
        elif newest is None and self.survey.has_earlier_run:
            cause = f"The local steps on these hosts are of an earlier run at {run}"
        elif newest is not None and not newest.is_whole:
            cause = f"Local step {newest.number} has lost more copies than `replicas` allows"
        elif newest is not None and (restored is None or restored.step < newest.number):
            cause = f"Local step {newest.number} cannot be read"
        else:
            return None
        if restored is None:
            return f"{cause}, and no other step is left, so training starts from scratch."
        if restored.copy.is_in_directory:
            return f"{cause}, so training resumes from step {restored.step} in {run}."
        return f"{cause}, so training resumes from local step {restored.step}."

    def _stands_for_durable(self, step: SpreadStep) -> bool:
        """Whether to read this first, though `directory` has the step. That may be another save."""
        (summary,) = _engine.summarize_steps([self._place.reserve(step.number)])
        if summary is None:
            return step.is_whole
        return bool(step.roots) and summary.save_id == _engine.parse_local_name(step.name).save_id
