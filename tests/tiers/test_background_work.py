"""The service deletes and evicts steps between a `Checkpointer`'s listing and its next request."""

import contextlib
import shutil

import numpy as np
import pytest

import shardkeep as sk
from shardkeep.tiers import Client
from tests.support import old_orbax
from tests.support.tier_service import out_of_reach, tree

pytestmark = pytest.mark.engine


class LateClient(Client):
    """Inside `behind`, it lists the steps as they were when `freeze` was called."""

    def __init__(self, service):
        service.start("--lease", "0")
        self._service = service

    @property
    def _connection(self):
        """The service has another port each time that it starts."""
        return self._service.client._connection

    def freeze(self):
        self.frozen = self._get("search", "run")

    @contextlib.contextmanager
    def behind(self):
        self._get = lambda name, execution_id: self.frozen
        try:
            yield
        finally:
            del self._get


def evict_all(service, steps):
    service.start("--lease", "0", "--capacity", "0")
    service.settles(dict.fromkeys(steps, "evicted"))


def test_a_rollback_goes_on_if_a_step_that_retention_let_go_has_gone(service):
    client = LateClient(service)
    for step in (1, 2, 3):
        service.save(step)
    service.settles({1: "durable", 2: "durable", 3: "durable"})
    client.freeze()
    client.delete("run", 2, after=3)
    service.settles({1: "durable", 3: "durable"})
    with sk.Checkpointer("run", tiers=client) as ckpt:
        with client.behind():
            ckpt.rollback(1)
        assert ckpt.steps() == [1]


def save_until_diverged(ckpt, service):
    """Step 1 is the best, step 2 the last finite one, and step 3 has diverged."""
    for step, loss in {1: 1.0, 2: 2.0, 3: 0.5}.items():
        ckpt.save(step, {"w": np.full(3, np.nan if step == 3 else 1.0)}, {"loss": loss})
    ckpt.wait()
    service.settles({1: "durable", 2: "durable", 3: "durable"})


def test_steps_that_are_evicted_after_the_listing_are_still_compared(service):
    client = LateClient(service)
    with sk.Checkpointer("run", tiers=client) as ckpt:
        save_until_diverged(ckpt, service)
        client.freeze()
        evict_all(service, [1, 2, 3])
        with client.behind():
            assert ckpt.best_step("loss") == 1
            assert ckpt.latest_step(finite=True) == 2


def test_steps_that_are_purged_from_the_fast_tier_are_still_compared(service):
    with sk.Checkpointer("run", tiers=service.start()) as ckpt:
        save_until_diverged(ckpt, service)
        for step in (1, 2):
            shutil.rmtree(service.fast / f"run/{step}")
        assert ckpt.best_step("loss") == 1
        assert ckpt.latest_step(finite=True) == 2


def test_steps_in_a_tier_that_is_not_mounted_are_not_left_out_of_a_comparison(service):
    with sk.Checkpointer("run", tiers=LateClient(service)) as ckpt:
        save_until_diverged(ckpt, service)
        evict_all(service, [1, 2, 3])
        with out_of_reach(service.durable):
            with pytest.raises(sk.StorageError, match="step 1 of execution run is out of reach"):
                ckpt.best_step("loss")
            with pytest.raises(sk.StorageError, match="step 1 of execution run is out of reach"):
                ckpt.latest_step(finite=True)


def test_retention_goes_on_while_evicted_steps_are_out_of_reach(service):
    with sk.Checkpointer("run", tiers=LateClient(service), keep=sk.Best(1, "loss")) as ckpt:
        ckpt.save(1, tree(1), {"loss": 1}).result()
        evict_all(service, [1])
        with out_of_reach(service.durable):
            for step, loss in {2: 3, 3: 2, 4: 4}.items():
                ckpt.save(step, tree(step), {"loss": loss})
            assert ckpt.steps() == [1, 3, 4]


def test_best_spares_a_step_without_its_metric_that_was_out_of_reach_at_the_restart(service):
    with sk.Checkpointer("run", tiers=LateClient(service)) as ckpt:
        ckpt.save(1, tree(1), {"old": 1})
    evict_all(service, [1])
    with sk.Checkpointer("run", tiers=service.client, keep=sk.Best(1, "new")) as ckpt:
        with out_of_reach(service.durable):
            ckpt.save(2, tree(2), {"new": 1})
            assert ckpt.steps() == [1, 2]
        ckpt.save(3, tree(3), {"new": 0})
        assert ckpt.steps() == [1, 3]


def test_a_step_that_retention_has_let_go_takes_no_metrics_while_it_waits(service):
    client = service.start()
    service.save(1)
    client.delete("run", 1, after=2)
    with pytest.raises(sk.NotFoundError, match="retention has let step run/1 go"):
        sk.Checkpointer("run", tiers=client).add_metrics(1, {"loss": 1})


def add_step_of_orbax(service):
    shutil.copytree(old_orbax.GOLDEN / "0.11.5/run/7", service.fast / "run/7")
    service.client.finalize("run", 7)


def test_retention_does_not_keep_another_librarys_step_from_being_evicted(service):
    client = service.start()
    add_step_of_orbax(service)
    with sk.Checkpointer("run", tiers=client, keep=sk.Last(1)) as ckpt:
        ckpt.save(8, tree(8))
    assert [step.step for step in client.steps("run") if step.leased] == [8]


def test_another_librarys_step_is_not_deleted_if_it_has_moved_or_is_out_of_reach(service):
    client = LateClient(service)
    service.save(1)
    add_step_of_orbax(service)
    service.settles({1: "durable", 7: "durable"})
    client.freeze()
    evict_all(service, [1, 7])
    with sk.Checkpointer("run", tiers=client) as ckpt, client.behind():
        with pytest.raises(sk.UnsupportedError, match="another library wrote"):
            ckpt.delete(7)
        with pytest.raises(sk.UnsupportedError, match="another library wrote"):
            ckpt.rollback(1)
    with out_of_reach(service.durable), pytest.raises(sk.StorageError, match="out of reach"):
        sk.Checkpointer("run", tiers=client).delete(7)
    assert service.states() == {1: "evicted", 7: "evicted"}
