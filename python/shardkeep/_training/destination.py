"""Saves one step to a run's `directory`, and tells the run of it."""

import dataclasses

from shardkeep._arguments import Location
from shardkeep._records import Sizes, Transaction
from shardkeep._save.native import Existing, FolderDestination, Options
from shardkeep._training.health import Health
from shardkeep._training.steps.place import Place


class StepDestination(FolderDestination):
    """The folder at `path`, which `place` has reserved for `step`.

    If it `replaces_foreign`, another library's damaged step is there. The save then goes beside
    that library's files, which stay as they are.
    """

    # A step's folder may hold the user's own files, such as those that a rollback has left.
    _without_overwrite = Existing.KEEP_OTHER_FILES

    def __init__(
        self,
        place: Place,
        step: int,
        path: Location,
        options: Options,
        health: Health,
        *,
        replaces_foreign: bool,
    ) -> None:
        self._place = place
        self._step = step
        self._health = health
        self._may_replace_step = options.overwrite
        if replaces_foreign:
            options = dataclasses.replace(options, overwrite=True)
        super().__init__(path, options)

    def commit(self, reports: list[bytes]) -> Sizes:
        sizes = super().commit(reports)
        self._place.finalize(self._step)
        return sizes

    def after_commit(self) -> None:
        if self.operation.is_primary:
            self._health.note_commit(self._step, self._save.nonfinite_names(), is_durable=True)

    def _claim(self) -> Transaction:
        self._place.begin(self._step, overwrite=self._may_replace_step)
        return super()._claim()
