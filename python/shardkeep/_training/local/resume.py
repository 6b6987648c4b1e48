"""Offers a resume the local steps beside those in `directory`, and says what was lost."""

from contextlib import AbstractContextManager

from shardkeep import _engine, _threads
from shardkeep._arguments import Location
from shardkeep._errors import CorruptError, MismatchError
from shardkeep._training.local.hosts import Hosts
from shardkeep._training.local.survey import SpreadStep
from shardkeep._training.steps import advice
from shardkeep._training.steps.folder import FolderPlace
from shardkeep._training.steps.place import StepCopy


class AllCopies:
    """What one resume may choose from, once `hosts` has made a survey."""

    def __init__(self, hosts: Hosts, place: FolderPlace, *, is_primary: bool) -> None:
        self._hosts = hosts
        self._place = place
        self.name = place.name
        # The first listing of `directory` runs during the survey.
        self._listing = _threads.submit(place.copies, "shardkeep-list") if is_primary else None

    def copies(self) -> list[StepCopy]:
        listing = self._listing
        self._listing = None
        durable = self._place.copies() if listing is None else listing.result()
        numbers = {copy.number for copy in durable}
        local = [
            StepCopy(step.number, local_name=step.name, is_in_directory=step.number in numbers)
            for step in self._hosts.found.steps
            if (self._is_preferred(step) if step.number in numbers else step.is_whole)
        ]
        return sorted(local + durable, key=lambda copy: -copy.number)

    def check_resume(self, step: int | None) -> list[str]:
        if damage := self._hosts.found.damage:
            raise CorruptError(damage)
        return self._check_loss(step) + self._check_strays(step) + self._place.check_folder(step)

    def reading(self, copy: StepCopy) -> AbstractContextManager[Location | _engine.Source]:
        if copy.local_name is None:
            return self._place.reading(copy)
        return self._hosts.reading(self.step_of(copy), self._place.location)

    def set_aside(self, step: int) -> str | None:
        return self._place.set_aside(step)

    def step_of(self, copy: StepCopy) -> SpreadStep:
        return next(step for step in self._hosts.found.steps if step.name == copy.local_name)

    def loss(self, resumed: int | None) -> str | None:
        """Describes a local step that the hosts should have had, and have lost. None if none."""
        found = self._hosts.found
        newest = next(iter(found.steps), None)
        held = -1 if newest is None else newest.number
        resumed = -1 if resumed is None else resumed
        if found.noted is not None and found.noted > max(held, resumed):
            return f"No host has local step {found.noted}"
        if newest is None and found.expects_steps:
            return "No host has a local step, though the run has saved some"
        if newest is None:
            return None
        if not newest.is_whole:
            return f"Local step {held} has lost more copies than `replicas` allows"
        return f"Local step {held} cannot be read" if held > resumed else None

    def _check_loss(self, step: int | None) -> list[str]:
        if (loss := self.loss(step)) is None:
            return []
        if outage := self._hosts.found.outage:
            raise MismatchError(
                f"{loss}. It may be whole, since a host's folder cannot be read: {outage}\n  Mend"
                f" that folder, or leave that host out. {advice.to_go_on_from(self.name, step)}"
            )
        if step is None:
            raise MismatchError(
                f"{loss}, and {_engine.printable(self.name)} has no other step. Start the job on"
                f" the hosts that have it, with the same `local`. {advice.to_start_over(self.name)}"
            )
        return [f"{loss}, so training resumes from step {step}."]

    def _check_strays(self, step: int | None) -> list[str]:
        found = self._hosts.found
        if not found.strays or (step is not None and found.strays[0].number <= step):
            return []
        stray = found.strays[0].number
        run = _engine.printable(self.name)
        if found.has_run_file:
            return [
                f"{run} is a copy of a run that has gone on to local step {stray} since, so"
                f" training resumes from step {step}."
            ]
        if step is None:
            return [
                f"Training starts from scratch. Local step {stray} is of an earlier run at {run},"
                f" and stays in {_engine.printable(self._hosts.folder)} until you remove it."
            ]
        raise MismatchError(
            f"the hosts have local step {stray} of {run}, whose run.shardkeep is missing.\n"
            f"  {advice.for_unknown_local_steps(self.name)}"
        )

    def _is_preferred(self, step: SpreadStep) -> bool:
        """Whether to prefer this to the same step in `directory`, which may be another save."""
        path = self._place.location.child(_engine.step_name(step.number))
        (summary,) = _engine.summarize_steps([path])
        if summary is None:
            return step.is_whole
        return bool(step.roots) and summary.save_id == _engine.parse_local_name(step.name).save_id
