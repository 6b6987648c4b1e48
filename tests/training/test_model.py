"""Random histories of runs, with kills, lost hosts, NaNs and moved folders, against a model.

After each event, every run is read from every host, and must keep three rules:

1. A load gives what was saved, or raises.
2. A run resumes from the newest step that survives, or raises. It names a step that is lost.
3. Nothing is deleted unless it is this run's, and its successor is whole.

`SHARDKEEP_HISTORIES` sets how many histories are tried.
"""

import dataclasses
import itertools
import json
import math
import os
import random
import shutil
import signal
import time
import warnings
from pathlib import Path

import pytest

import shardkeep as sk
from tests.support import scripts
from tests.support.oracle import assert_same
from tests.training.model_job import open_run, tree

pytestmark = [pytest.mark.engine, pytest.mark.longest, pytest.mark.processes, pytest.mark.stress]


# How often each method of `World` is the next event.
EVENTS = {
    "save": 30,
    "save_locally": 20,
    "score": 7,
    "delete": 7,
    "rollback": 5,
    "hold": 4,
    "release": 2,
    "remove_step_by_hand": 2,
    "kill": 2,
    "restart_elsewhere": 12,
    "wipe_host": 3,
    "rename": 3,
    "move_to_another_disk": 1,
    "copy": 3,
}


@dataclasses.dataclass(frozen=True)
class Save:
    step: int
    serial: int
    is_poisoned: bool
    metrics: dict = dataclasses.field(compare=False)

    def assert_holds(self, state):
        assert_same(state, tree(self.serial, self.is_poisoned))


@dataclasses.dataclass(eq=False)
class Run:
    directory: Path
    steps: dict[int, Save] = dataclasses.field(default_factory=dict)
    # By their folders, the local steps that count, and those of which a kill has left that open.
    local: dict[Path, Save] = dataclasses.field(default_factory=dict)
    doubtful: dict[Path, Save] = dataclasses.field(default_factory=dict)
    # All local steps that it has saved, whether they count or not.
    owned: dict[Path, Save] = dataclasses.field(default_factory=dict)
    # The copies that have found it gone, and so may take its local steps.
    heirs: list["Run"] = dataclasses.field(default_factory=list)
    # None if a kill has left that open.
    has_saved: bool | None = False
    # Its last local step, and whether the job that saved it has closed, and so has noted it.
    last_local: int | None = None
    is_noted: bool = True
    # Set for a copy, until it saves.
    original: "Run | None" = None
    # Whether it has saved since its folder came to be where it is.
    has_saved_here: bool = False
    # The step that a follower holds.
    held: int | None = None

    def doubt(self, is_affected):
        for folder, save in list(self.local.items()):
            if is_affected(save.step):
                self.doubtful[folder] = self.local.pop(folder)

    def disown(self, is_affected):
        self.doubt(is_affected)
        self.doubtful = {f: s for f, s in self.doubtful.items() if not is_affected(s.step)}
        if self.last_local is not None and is_affected(self.last_local):
            self.last_local = None


def divergences(saves):
    """For each step that has diverged, the last one before it that had not."""
    finite_steps = {}
    last = None
    for save in sorted(saves, key=lambda save: save.step):
        if last is not None and save.is_poisoned and not last.is_poisoned:
            finite_steps[save.step] = last.step
        else:
            last = save
    return finite_steps


def best_of(steps):
    diverged = divergences(steps.values())
    ranked = [step for step, save in steps.items() if not math.isnan(save.metrics["loss"])]
    return min(ranked, key=lambda n: (n in diverged, steps[n].metrics["loss"], -n), default=None)


def retained(steps, held):
    kept = {best_of(steps), held, *sorted(steps)[-2:]}
    kept |= {finite for step, finite in divergences(steps.values()).items() if step in kept}
    return {step: save for step, save in steps.items() if step in kept}


def is_committed(folder):
    return (folder / "root.shardkeep").exists()


def present(saves, host):
    return [
        save for folder, save in saves.items() if folder.parent == host and is_committed(folder)
    ]


def resume(run, host):
    """The step, its state and the warnings. The step is "refused" if `restore_or` has raised."""
    with warnings.catch_warnings(record=True) as caught, open_run(run.directory, host) as reader:
        warnings.simplefilter("always")
        try:
            state, step = reader.restore_or(tree(0, is_poisoned=False))
        except sk.MismatchError as error:
            return "refused", None, str(error)
    return step, state, " ".join(str(warning.message) for warning in caught)


def check_resume(run, host):
    """Rules 1 and 2. Returns the step that a job on `host` would start from."""
    step, state, said = resume(run, host)
    certain = [*run.steps.values(), *present(run.local, host)]
    possible = certain + present(run.doubtful, host)
    newest = max((save.step for save in certain), default=-1)
    is_ahead = run.last_local is not None and run.last_local > newest
    if step == "refused":
        may_be_ahead = host is None and (is_ahead or not run.is_noted)
        assert may_be_ahead or (not certain and run.has_saved is not False), said
        assert "To start over" in said or "rollback" in said
    elif step is None:
        assert not certain
        assert not run.has_saved
    else:
        assert step >= newest
        saves = [run.steps[step]] if step in run.steps else possible
        (save,) = {s for s in saves if (s.step, s.serial) == (step, state["serial"])}
        save.assert_holds(state)
        if run.is_noted and is_ahead and run.last_local > step:
            assert host is not None
            assert f"local step {run.last_local}," in said
        if step in divergences(run.steps.values()) and host is None:
            assert "has diverged" in said
    return step


class World:
    """Some runs, two hosts, and one job, which trains one of the runs."""

    def __init__(self, top, seed, launcher):
        self.top = top
        self.choices = random.Random(seed)
        self.serials = itertools.count(1)
        self.hosts = [top / "host0", top / "host1"]
        self.runs = [Run(top / "run")]
        self.run = self.runs[0]
        self.host = self.hosts[0]
        self.launcher = launcher
        self.job_id = int(launcher.stdout.readline())
        self.followers = {}
        self.took = {}
        # Whether the job has a `Checkpointer`, its last step, and whether it has saved locally.
        self.is_open = False
        self.position = 0
        self.has_saved_locally = False

    def save(self, call="save"):
        run = self.start()
        step = self.position + 1
        if call == "maybe_save":
            step += step % 2
        loss = math.nan if step % 5 == 3 else step * 7 % 11
        save = Save(step, next(self.serials), self.choices.random() < 0.25, {"loss": loss})
        finite = self.finite_step()
        before = self.local_folders()
        is_done = self.call(call, step, save.serial, save.is_poisoned, save.metrics)

        after = self.local_folders()
        is_local = self.host is not None and step % 2 == 0
        assert len(after - before) == is_local or not is_done
        # Rule 3, on the hosts.
        assert before - after <= set(run.owned)
        if after <= before:
            newest = max(present_steps(run.local, before, self.host), default=None)
            assert newest in (None, *present_steps(run.local, after, self.host))

        saved = run.steps | {step: save} if call == "save" else run.steps
        self.settle_steps(retained(saved, run.held) if call == "save" else saved, is_done, save)
        self.note_save(save, after - before, is_done)
        if is_done and not save.is_poisoned:
            assert self.finite_step() == step
        elif is_done and finite is not None and not self.is_poisoned(finite):
            assert self.finite_step() == finite
        if is_done and call == "save":
            assert {int(file.parent.name) for file in run.directory.glob("*/*")} == set(run.steps)

    def save_locally(self):
        self.start()
        self.save("save" if self.host is None else "maybe_save")

    def score(self):
        if steps := self.start().steps:
            step = self.choices.choice(sorted(steps))
            metrics = {"loss": -step % 13, "scored": True}
            is_done = self.call("add_metrics", step, metrics)
            scored = dataclasses.replace(steps[step], metrics=metrics)
            self.settle_steps(steps | {step: scored}, is_done)

    def delete(self):
        if (step := self.some_step()) is not None:
            self.remove("delete", step, lambda other: other == step)

    def rollback(self):
        if (step := self.some_step()) is not None:
            highest = max(self.run.steps, default=None)
            self.remove("rollback", step, lambda other: other > step)
            # After a kill, a restart never resumes from a step in between.
            assert max(self.run.steps, default=-1) in (highest, *range(-1, step + 1))

    def hold(self):
        if steps := self.run.steps:
            step = self.choices.choice(sorted(steps))
            self.followers[self.run] = sk.Checkpointer(self.run.directory).follow(after=step - 1)
            self.run.held = next(self.followers[self.run])
            assert self.run.held == step

    def release(self):
        self.followers.pop(self.run, None)
        self.run.held = None

    def remove_step_by_hand(self):
        if steps := self.run.steps:
            step = self.choices.choice(sorted(steps))
            shutil.rmtree(self.run.directory / str(step))
            self.settle_steps({n: save for n, save in steps.items() if n != step}, is_done=True)

    def kill(self):
        os.kill(self.job_id, signal.SIGKILL)
        while (line := self.launcher.stdout.readline()) == "done\n":
            pass
        self.job_id = int(line)
        self.is_open = False

    def restart_elsewhere(self):
        self.stop()
        self.run = self.choices.choice(self.runs)
        self.host = self.choices.choice([*self.hosts, *self.hosts, None])

    def wipe_host(self):
        self.stop()
        shutil.rmtree(self.choices.choice(self.hosts), ignore_errors=True)

    def rename(self):
        self.stop()
        self.release()
        if self.run.has_saved_here or not self.run.original:
            self.run.directory = self.run.directory.rename(self.new_directory())
            self.note_departure(self.run)

    def move_to_another_disk(self):
        self.stop()
        self.release()
        if self.run.has_saved_here:
            old = self.run.directory
            self.run.directory = shutil.copytree(old, self.new_directory())
            shutil.rmtree(old)
            self.note_departure(self.run)

    def copy(self):
        self.stop()
        self.release()
        run = self.run
        if run.has_saved_here and len(self.runs) < 3:
            copy = dataclasses.replace(
                run,
                directory=shutil.copytree(run.directory, self.new_directory()),
                local=dict(run.local),
                doubtful=dict(run.doubtful),
                owned={},
                heirs=[],
                original=run,
                has_saved_here=False,
            )
            copy.doubt(lambda step: not run.is_noted or step != run.last_local)
            for other in self.runs:
                if run in other.heirs:
                    other.heirs.append(copy)
            self.runs.append(copy)

    def check(self):
        for run in self.runs:
            with open_run(run.directory) as reader:
                assert reader.steps() == sorted(run.steps)
                assert reader.best_step("loss") == best_of(run.steps)
                for step, save in run.steps.items():
                    save.assert_holds(reader.load(step))
            for host in (*self.hosts, None):
                check_resume(run, host)

    def start(self):
        """Opens the job. Where a resume is refused, it does what the error advises."""
        if self.is_open:
            return self.run
        if (step := check_resume(self.run, self.host)) == "refused":
            self.release()
            if self.run.steps:
                step = max(self.run.steps)
                with open_run(self.run.directory, self.host) as ckpt:
                    ckpt.rollback(step)
                self.run.disown(lambda other: other > step)
            else:
                step = None
                self.start_over()
            assert check_resume(self.run, self.host) == step
        self.call("open", str(self.run.directory), self.host and str(self.host), may_kill=False)
        self.is_open = True
        self.position = step or 0
        self.has_saved_locally = False
        return self.run

    def start_over(self):
        shutil.rmtree(self.run.directory)
        self.note_departure(self.run)
        self.runs.remove(self.run)
        self.run = Run(self.run.directory)
        self.runs.append(self.run)

    def stop(self):
        if self.is_open:
            self.call("close", may_kill=False)
            self.run.is_noted |= self.has_saved_locally
            self.run.has_saved = self.has_saved_locally or self.run.has_saved
        self.is_open = False

    def call(self, name, *arguments, may_kill=True):
        """Returns whether the call has ended before the job was killed."""
        print(json.dumps([name, *arguments]), file=self.launcher.stdin, flush=True)
        assert self.launcher.stdout.readline() == "started\n"
        began = time.perf_counter()
        if may_kill and self.choices.random() < 0.2:
            time.sleep(self.choices.uniform(0, self.took.get(name, 0.005)))
            self.kill()
            return False
        assert self.launcher.stdout.readline() == "done\n"
        self.took[name] = time.perf_counter() - began
        return True

    def remove(self, call, step, is_affected):
        run = self.run
        before = self.local_folders()
        is_done = self.call(call, step)
        assert before - self.local_folders() <= set(run.owned)
        self.settle_steps({n: save for n, save in run.steps.items() if not is_affected(n)}, is_done)
        if is_done:
            run.disown(is_affected)
            left = [*run.steps, *(s.step for s in present(run.local | run.doubtful, self.host))]
            self.position = step if call == "rollback" else max(left, default=0)
        else:
            run.doubt(is_affected)
            run.is_noted = False

    def settle_steps(self, expected, is_done, new=None):
        """Rule 3, in `directory`. After a kill each step is as it was, or as it would have been."""
        run = self.run
        with open_run(run.directory) as reader:
            found = {step: reader.metrics(step) for step in reader.steps()}
        outcomes = [expected] if is_done else [expected, run.steps]
        assert set.intersection(*map(set, outcomes)) <= set(found)
        if new is not None and new.step not in found:
            assert set(found) == set(run.steps)
        run.steps = {}
        for step, metrics in found.items():
            saves = (steps[step] for steps in outcomes if step in steps)
            run.steps[step] = next(s for s in saves if repr(s.metrics) == repr(metrics))
        if run.held not in found:
            self.release()

    def note_save(self, save, folders, is_done):
        run = self.run
        is_durable = run.steps.get(save.step) is save
        # Steps that the job has gone back past may stop counting, and those above this one must.
        if is_done and run.is_noted:
            run.local = {f: old for f, old in run.local.items() if old.step < save.step}
        run.doubt(lambda step: step > self.position)
        if self.host is None or (run.last_local or 0) > self.position:
            run.last_local = None
        for folder in folders:
            run.local[folder] = save
            run.owned[folder] = save
            for heir in run.heirs:
                heir.doubtful[folder] = save
            run.last_local = save.step
            self.has_saved_locally = True
        if folders or not is_done:
            run.is_noted = False
        if is_done and is_durable:
            run.has_saved = True
        elif (is_durable or folders) and not run.has_saved:
            run.has_saved = None
        if is_done:
            run.original = None
            run.has_saved_here = True
        self.position = save.step

    def note_departure(self, original):
        """A copy that finds its original gone may be all that is left of it."""
        original.has_saved_here = False
        for run in self.runs:
            if run.original is original:
                run.doubtful |= original.owned
                original.heirs.append(run)

    def some_step(self):
        run = self.start()
        with open_run(run.directory, self.host) as reader:
            steps = [step for step in reader.steps() if step <= self.position]
        return self.choices.choice(steps) if steps else None

    def finite_step(self):
        with open_run(self.run.directory, self.host) as reader:
            return reader.latest_step(finite=True)

    def is_poisoned(self, step):
        local = present(self.run.local | self.run.doubtful, self.host)
        saves = [*self.run.steps.values(), *local]
        return any(save.is_poisoned for save in saves if save.step == step)

    def local_folders(self):
        return {f for host in self.hosts for f in host.glob("[0-9]*") if is_committed(f)}

    def new_directory(self):
        return self.top / f"run{next(self.serials)}"


def present_steps(saves, folders, host):
    return [save.step for f, save in saves.items() if f in folders and f.parent == host]


@pytest.mark.parametrize("seed", range(int(os.environ.get("SHARDKEEP_HISTORIES", "3"))))
def test_any_history_keeps_the_three_rules(tmp_path, seed):
    code = "from tests.training.model_job import launch_jobs; launch_jobs()"
    # The job ends with its input.
    with scripts.start(code, stdin=-1, stderr=None) as launcher:
        world = World(tmp_path, seed, launcher)
        world.check()
        for event in world.choices.choices(list(EVENTS), list(EVENTS.values()), k=60):
            print(event, world.run.directory.name, world.host and world.host.name, world.position)
            getattr(world, event)()
            world.check()
