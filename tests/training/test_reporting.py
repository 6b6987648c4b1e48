"""`on_save`, the log's lines, and JAX's monitoring."""

import logging
import re

import jax
import pytest

import shardkeep as sk
from tests.support import releases
from tests.support.runs import state


def test_on_save_gets_each_report_and_may_use_the_run_before_retention_does(path):
    reports = {}

    def on_save(step, report):
        reports[step] = report
        assert step in ckpt.steps()
        ckpt.add_metrics(step, {"val": abs(ckpt.load(step)["step"] - 1)})

    with sk.Checkpointer(path, keep=sk.Best(1, "val"), on_save=on_save) as ckpt:
        for step in range(4):
            assert ckpt.save(step, state(step)).result() is reports[step]
        assert ckpt.steps() == [1, 3]


@pytest.mark.parametrize("call", ["wait", "close", "steps", "maybe_save", "save"])
def test_an_error_of_on_save_is_logged_and_raised_once_and_its_step_stays(path, caplog, call):
    ckpt = sk.Checkpointer(path, every=10, on_save=lambda step, report: 1 / step)
    ckpt.save(0, 0).result()
    with pytest.raises(ZeroDivisionError):
        getattr(ckpt, call)(*([1, 1] if "save" in call else []))
    ckpt.close()
    assert (ckpt.steps(), caplog.text.count("on_save for step 0 failed")) == ([0], 1)


def test_on_save_is_not_called_for_a_save_that_fails(path):
    path.mkdir()
    (path / "1").touch()
    with pytest.raises(sk.AlreadyExistsError), sk.Checkpointer(path, on_save=pytest.fail) as ckpt:
        ckpt.save(1, 1)


@pytest.mark.parametrize(
    ("keeps", "error"),
    [(lambda steps: {}["loss"], KeyError), (lambda steps: [True], sk.MismatchError)],
)
def test_a_policy_that_fails_deletes_nothing_and_is_heard_of(path, keeps, error):
    class Faulty(sk.Policy):
        def keeps(self, steps, now):
            return keeps(steps) if len(steps) > 1 else steps

    with pytest.raises(error), sk.Checkpointer(path, keep=Faulty()) as ckpt:
        ckpt.save(1, 1)
        ckpt.save(2, 2)
    assert ckpt.steps() == [1, 2]


def test_each_save_restore_and_deletion_logs_a_line_and_records_its_durations(where, caplog):
    events = []

    def listen(event, seconds, **_):
        events.append((event, seconds))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        with caplog.at_level(logging.INFO, "shardkeep"), where.open(keep=sk.Last(1)) as ckpt:
            for step in (1, 2):
                ckpt.save(step, state(step))
            ckpt.restore_or(state(0))
            ckpt.delete(2)
    finally:
        releases.unregister_duration_listener(listen)
    line = r"(\w+) .*: ([\d.]+) \w+ in [\d.]+ s, at [\d.]+ \w+/s, with a stall of [\d.]+ s\."
    verbs, sizes = zip(
        *(re.fullmatch(line, text).groups() for text in caplog.messages), strict=True
    )
    assert verbs == ("Saved", "Saved", "Deleted", "Restored", "Deleted")
    assert sizes[0] == sizes[3] == "400.0" and float(sizes[2]) > 0
    actions = ["save", "save", "delete", "restore", "delete"]
    expected = [f"/shardkeep/{a}/{what}_sec" for a in actions for what in ("duration", "stall")]
    ours = [(event, seconds) for event, seconds in events if event.startswith("/shardkeep")]
    assert [event for event, _ in ours] == expected
    assert all(seconds > 0 for _, seconds in ours[::2])
