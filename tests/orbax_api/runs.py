"""Random training runs, which either library's managers can play."""

import dataclasses
import datetime
import operator
import os
import random
import re
from collections.abc import Mapping

import jax
import numpy as np

from tests.support.jobs import spread

# An error counts as the first of these that it is.
ERRORS = (FileExistsError, FileNotFoundError, KeyError, NotImplementedError, TypeError, ValueError)
HOUR = datetime.timedelta(hours=1)


def state(value):
    return {"w": spread(np.arange(8.0, dtype=np.float32) + value, ("x",)), "n": value}


def plain(value):
    """A result as lists and dicts, which compare alike across libraries and processes."""
    if isinstance(value, Mapping):
        return {key: plain(inner) for key, inner in value.items()}
    if isinstance(value, jax.Array):
        return [(str(shard.index), shard.data.tolist()) for shard in value.addressable_shards]
    return value


class Odd:
    """A user's policy of either kind."""

    def should_save(self, step, previous_steps, *, context):
        return step.step % 2 == 1 or len(previous_steps) < 2

    def should_preserve(self, checkpoints, *, context):
        return [info.step % 2 == 1 for info in checkpoints]


def maybe(rng, chance, **choices):
    return {name: rng.choice(values) for name, values in choices.items() if rng.random() < chance}


def save_policy(rng, policies):
    makers = [
        lambda: policies.FixedIntervalPolicy(rng.randint(1, 3)),
        lambda: policies.SpecificStepsPolicy(rng.sample(range(30), 15)),
        lambda: policies.ContinuousCheckpointingPolicy(
            **maybe(
                rng,
                0.6,
                minimum_interval_secs=[0, 3600],
                target_interval_steps=[3, 4],
                deferral_window_steps=[0, 1],
            )
        ),
        Odd,
    ]
    policy = rng.choice(makers)()
    other = rng.choice([policies.InitialSavePolicy, policies.PreemptionCheckpointingPolicy])()
    return policies.AnySavePolicy([other, policy]) if rng.random() < 0.4 else policy


def preservation_policy(rng, policies):
    few = [None, 1, 2]
    makers = [
        lambda: policies.LatestN(rng.choice([*few, 0, 3])),
        lambda: policies.EveryNSteps(rng.randint(2, 3), rng.random() < 0.5, rng.choice(few)),
        lambda: policies.EveryNStepsClosest(rng.randint(2, 5), rng.choice(few)),
        lambda: policies.EveryNSeconds(rng.choice([0, 3600])),
        lambda: policies.LatestDuration(HOUR),
        lambda: policies.BestN(
            get_metric_fn=operator.itemgetter("loss"),
            n=rng.choice([*few, 0]),
            reverse=rng.random() < 0.5,
            keep_checkpoints_without_metrics=rng.random() < 0.5,
        ),
        Odd,
    ]
    chosen = [make() for make in rng.sample(makers, rng.choice([1, 1, 2]))]
    return chosen[0] if len(chosen) == 1 else policies.AnyPreservationPolicy(chosen)


@dataclasses.dataclass
class Session:
    """One manager, from its opening to its close. Subclasses define `open` and `calls`."""

    ocp: object
    rng: random.Random
    directory: object
    names: dict
    is_single: bool
    # Whether a policy looks at the save under way, so that its answer would depend on timing.
    is_timed: bool = False
    # With a trash, the steps that this session has had. Orbax cannot put one there twice.
    seen: set | None = None

    def next_step(self):
        steps = self.steps()
        step = max(0, max(steps, default=0) + self.rng.choice([-2, 0, 1, 1, 1, 1, 2, 3]))
        if self.seen is not None:
            step = max(self.seen) + 1 if step in self.seen - set(steps) else step
            self.seen.add(step)
        return step

    def some_step(self):
        steps = self.steps()
        return self.rng.choice(steps) if steps and self.rng.random() < 0.85 else 99

    def notes(self):
        metrics = [{"loss": self.rng.randint(0, 3) / 2}]
        custom = [{"note": self.rng.randint(0, 9)}]
        return maybe(self.rng, 0.75, metrics=metrics) | maybe(self.rng, 0.3, custom_metadata=custom)

    def policies(self, chance, deciding, preserving):
        made = {}
        if self.rng.random() < chance:
            made["save_decision_policy"] = save_policy(self.rng, deciding)
        if self.rng.random() < chance:
            made["preservation_policy"] = preservation_policy(self.rng, preserving)
        return made


class V0(Session):
    def open(self):
        ocp, rng = self.ocp, self.rng
        options = maybe(
            rng,
            0.4,
            save_interval_steps=[2, 3],
            best_fn=[operator.itemgetter("loss")],
            best_mode=["min", "max"],
            keep_checkpoints_without_metrics=[False],
            enable_async_checkpointing=[False],
        )
        options |= maybe(
            rng,
            0.12,
            save_on_steps=[range(1, 30, 4)],
            should_save_fn=[lambda step, latest: latest is None or step > latest + 1],
            todelete_subdir=[f"trash{rng.getrandbits(32)}x"],
            cleanup_tmp_directories=[True],
            prevent_write_metrics=[True],
            save_root_metadata=[False],
            create=[False],
        )
        options |= maybe(rng, 0.05, read_only=[True], best_mode=["best"])
        options |= self.policies(0.25, ocp.checkpoint_managers, ocp.checkpoint_managers)
        if "preservation_policy" not in options or rng.random() < 0.1:
            options |= maybe(rng, 0.7, max_to_keep=[0, 1, 2, 2, 3])
            options |= maybe(rng, 0.25, keep_period=[2, 3], keep_time_interval=[HOUR, 0 * HOUR])
        elif rng.random() < 0.2 and not re.search("Seconds|Duration", repr(options)):
            # Orbax cannot combine this with a policy that goes by time.
            options["lightweight_initialize"] = True
        if "read_only" in options:
            # After a forced save, Orbax would apply it.
            options.pop("preservation_policy", None)
        self.is_timed = "save_decision_policy" in options
        self.form = rng.choice(["args", "names", "handlers", "registry", "legacy"])
        self.manager = ocp.CheckpointManager(
            self.directory,
            options=ocp.CheckpointManagerOptions(**options, **self.names),
            **maybe(rng, 0.4, metadata=[{"job": rng.randint(0, 9)}]),
            **self.items(),
        )
        self.seen = set(self.steps()) if "todelete_subdir" in options else None

    def items(self):
        ocp, handlers = self.ocp, {"default": self.ocp.StandardCheckpointHandler()}
        if not self.is_single:
            handlers = {"state": handlers["default"], "config": ocp.JsonCheckpointHandler()}
        if self.form == "registry":
            return {"handler_registry": ocp.handlers.create_default_handler_registry(**handlers)}
        if self.form == "legacy":
            kind = self.rng.choice([ocp.Checkpointer, ocp.AsyncCheckpointer])
            made = {name: kind(handler) for name, handler in handlers.items() if name != "config"}
            made |= {"config": ocp.Checkpointer(handlers["config"])} if "config" in handlers else {}
            return {"checkpointers": made.get("default", made)}
        if self.form == "handlers":
            return {"item_handlers": handlers.get("default", handlers)}
        return {"item_names": list(handlers)} if self.form == "names" and not self.is_single else {}

    def steps(self):
        return list(self.manager.all_steps())

    def wait(self):
        self.manager.wait_until_finished()

    def close(self):
        self.manager.close()

    def arguments(self, tree_args, json_args, tree, config):
        if self.form == "legacy":
            return {"items": tree if self.is_single else {"state": tree, "config": config}}
        if self.is_single:
            return {"args": tree_args(tree)}
        return {"args": self.ocp.args.Composite(state=tree_args(tree), config=json_args(config))}

    def save(self):
        step, args, value = self.next_step(), self.ocp.args, self.rng.randint(0, 99)
        given = self.arguments(args.StandardSave, args.JsonSave, state(value), {"value": value})
        # Once Orbax has refused a step that exists, it tells policies that a save is under way.
        force = self.rng.random() < 0.2 and not (self.is_timed and step in self.steps())
        return self.manager.save(step, force=force, **given, **self.notes())

    def should_save(self):
        return self.manager.should_save(self.next_step())

    def queries(self):
        return self.manager.latest_step(), self.manager.best_step()

    def restore(self):
        step, args = self.rng.choice([self.some_step(), None]), self.ocp.args
        given = self.arguments(args.StandardRestore, args.JsonRestore, state(0), None)
        if self.rng.random() < 0.3:
            given = {}
        # Orbax would take a step that is not there for a sign that steps have named items.
        if step == 99 and self.is_single and self.form not in ("handlers", "legacy"):
            step = None
        return plain(self.manager.restore(step, **given))

    def restore_unknown_item(self):
        return self.manager.restore(
            None, args=self.ocp.args.Composite(x=self.ocp.args.JsonRestore())
        )

    def describe(self):
        if not self.steps():
            return self.manager.metadata().custom_metadata
        step = self.rng.choice(self.steps())
        found = self.manager.metadata(step)
        tree = found.item_metadata if self.is_single else found.item_metadata["state"]
        shape = None if tree is None else tuple(tree["w"].shape)
        run = self.manager.metadata().custom_metadata
        stored = self.manager.metrics(step)
        return run, stored, found.metrics, found.custom_metadata, sorted(found.item_handlers), shape

    def delete(self):
        return self.manager.delete(self.some_step())

    def reload(self):
        return self.manager.reload()

    at_once = (*["save"] * 9, "should_save", "queries", "queries")
    after_waiting = ("restore", "restore", "restore_unknown_item", "describe", "delete", "reload")


class V1(Session):
    def open(self):
        training, rng = self.ocp.v1.training, self.rng
        options = self.policies(
            0.7, training.save_decision_policies, training.preservation_policies
        )
        options |= maybe(rng, 0.3, custom_metadata=[{"job": 1}, {"job": 2}])
        options |= maybe(rng, 0.2, cleanup_tmp_directories=[True])
        if self.names:
            options["step_name_format"] = self.ocp.v1.path.step.standard_name_format(**self.names)
        self.is_timed = "FixedInterval" not in repr(options.get("save_decision_policy"))
        self.manager = training.Checkpointer(self.directory, **options)

    def steps(self):
        return [checkpoint.step for checkpoint in self.manager.checkpoints]

    def wait(self):
        self.manager.wait()

    def close(self):
        self.manager.close()

    def save(self):
        step, value, manager = self.next_step(), self.rng.randint(0, 99), self.manager
        options = maybe(self.rng, 0.25, force=[True], overwrite=[True]) | self.notes()
        if self.is_single:
            calls, what = [manager.save, manager.save_async], state(value)
        else:
            calls = [manager.save_checkpointables, manager.save_checkpointables_async]
            what = {"state": state(value), "more": {"value": value}}
        result = self.rng.choice(calls)(step, what, **options)
        return result if isinstance(result, bool | None) else "response"

    def should_save(self):
        return self.manager.should_save(self.next_step())

    def queries(self):
        listed = [(one.step, one.path.name, one.metrics) for one in self.manager.checkpoints]
        return listed, self.manager.latest and self.manager.latest.step

    def load(self):
        step = self.rng.choice([self.some_step(), None, self.manager.latest])
        if self.rng.random() < 0.5:
            return plain(self.manager.load(step, self.rng.choice([state(0), None])))
        wanted = self.rng.choice([None, {"state": state(0)}, {"x": None}])
        return plain(self.manager.load_checkpointables(step, wanted))

    def describe(self):
        step = self.some_step()
        tree, named = self.manager.metadata(step), self.manager.checkpointables_metadata(step)
        run, shape = self.manager.root_metadata().custom_metadata, tuple(tree.metadata["w"].shape)
        return run, shape, tree.step, tree.metrics, named.custom_metadata, sorted(named.metadata)

    def delete(self):
        return self.manager.delete(self.some_step(), missing_ok=self.rng.random() < 0.5)

    def reload(self):
        return self.manager.reload()

    at_once = (*["save"] * 8, "should_save", "queries")
    after_waiting = ("load", "load", "describe", "delete", "reload")


def attempt(call):
    try:
        return call()
    except ERRORS as error:
        return next(kind for kind in ERRORS if isinstance(error, kind)).__name__


def attempt_by_orbaxs_type(call):
    """Shardkeep's `StepAlreadyExistsError` of v0 is a `FileExistsError` besides."""

    def renamed():
        try:
            return call()
        except ValueError as error:
            if type(error).__name__ == "StepAlreadyExistsError":
                raise ValueError from error
            raise

    return attempt(renamed)


def folders(directory):
    """The run's steps and their items, and the steps in its trash."""
    found = [path.relative_to(directory) for path in directory.glob("*/*") if path.is_dir()]
    return sorted(map(str, found))


def play(seed, kind, directory, libraries, *, calls=10, barrier=lambda: None):
    """Plays a run, with a session for each of `libraries`, and returns all that they answered."""
    rng, trace = random.Random(seed), []
    names = maybe(rng, 0.3, step_prefix=["step", "a_1"], step_format_fixed_length=[1, 4])
    is_single = rng.random() < 0.5
    os.makedirs(directory, exist_ok=True)
    for number, ocp in enumerate(libraries):
        session = kind(ocp, random.Random(f"{seed} {number}"), directory, names, is_single)
        trace.append(("open", refusal := attempt(session.open)))
        if refusal:
            continue
        for _ in range(calls):
            name = session.rng.choice(session.at_once + session.after_waiting)
            # Orbax's answers to these calls would depend on how far its save has come.
            if name in session.after_waiting or session.is_timed or kind is V1:
                session.wait()
                barrier()
            answer = attempt_by_orbaxs_type(getattr(session, name))
            trace.append((name, answer, session.steps()))
        session.close()
        barrier()
        trace.append(("close", folders(directory)))
        barrier()
    return trace
