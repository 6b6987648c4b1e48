"""Runs in a bucket whose requests are late, or whose listings keep emptied folders."""

import dataclasses
from xml.sax.saxutils import escape

import pytest

import shardkeep as sk
from tests.support import proxy as faults, scripts
from tests.support.oracle import assert_same
from tests.support.runs import state


@pytest.fixture
def proxy(s3):
    with faults.Proxy(s3.endpoint) as proxy:
        yield proxy


def test_a_loads_own_storage_options_reach_the_run(s3):
    s3.save("run/1", state(1))
    # Without options, its requests go to a port that refuses them.
    ckpt = sk.Checkpointer(s3 / "run", storage_options={"retry_timeout": 0.1})
    assert_same(ckpt.restore_or(state(0), storage_options=s3.options), (state(1), 1))
    assert_same(ckpt.load(storage_options=s3.options), state(1))


def test_folders_that_stay_in_listings_cost_no_requests_for_ever(s3, proxy):
    folders = set()

    def keep_folders(proxy, request):
        """As Azure Data Lake Storage does, where a folder outlives its files."""
        if request.method == "PUT":
            folders.add(request.path.split("/", 2)[2].rpartition("/")[0])
        reply = proxy.forward(request)
        if request.query.get("prefix") != f"{s3.key}/run/":
            return reply
        entry, end = "<CommonPrefixes><Prefix>{}/</Prefix></CommonPrefixes>", "</ListBucketResult>"
        entries = "".join(entry.format(escape(folder)) for folder in folders)
        body = reply.body.replace(end.encode(), (entries + end).encode())
        headers = reply.headers | {"content-length": str(len(body))}
        return dataclasses.replace(reply, body=body, headers=headers)

    proxy.rule, requests = keep_folders, []
    options = {"keep": sk.Last(1), "storage_options": s3.behind(proxy).options}
    with sk.Checkpointer(s3 / "run", overwrite=True, **options) as ckpt:
        for step in range(7):
            proxy.log.clear()
            ckpt.save(step, step)
            ckpt.wait()
            requests.append(len(proxy.log))
        assert len(set(requests[2:])) == 1, requests
        # A step that is saved there again is not forgotten.
        for step in (0, 7):
            ckpt.save(step, step)
    assert s3.names("run") == ["7/root.shardkeep", "run.shardkeep"]


@pytest.mark.parametrize("suffix", [".pack", ".index"])
def test_a_put_that_lands_after_the_first_save_gave_up_blocks_no_restart(s3, proxy, suffix):
    proxy.rule = stalled = faults.when(
        lambda request: request.method == "PUT" and request.path.endswith(suffix), faults.hang
    )
    impatient = s3.behind(proxy).using(stall_timeout=0.5, retry_timeout=0.1)
    with pytest.raises(sk.StorageError):
        impatient.save("run/0", state(0))
    # A clean-up that comes before the PUT must not forget the save.
    scripts.clean(s3 / "run/0", s3.env)
    assert proxy.forward(stalled.hits[0]).status == 200
    assert any(name.endswith(suffix) for name in s3.names("run/0"))

    with sk.Checkpointer(s3 / "run", storage_options=s3.options) as ckpt:
        assert (ckpt.steps(), ckpt.restore_or("fresh")) == ([], ("fresh", None))
        # The data of another save, without its root, is a copy that has not finished.
        s3.request("PUT", f"run/0/{'a' * 32}-p0-0.pack", b"half copied")
        with pytest.raises(sk.CorruptError, match="every step"):
            ckpt.restore_or("fresh")
        ckpt.save(0, state(0))
    assert len(s3.names("run/0")) == 3


def test_a_follower_that_may_not_write_still_follows(s3, proxy, caplog):
    for step in (1, 2):
        s3.save(f"run/{step}", state(step))
    proxy.rule = faults.when(lambda request: request.method not in ("GET", "HEAD"), faults.deny)
    ckpt = sk.Checkpointer(s3 / "run", storage_options=s3.behind(proxy).options)
    assert [ckpt.load(step)["step"] for step in ckpt.follow(timeout=0)] == [1, 2]
    assert caplog.text.count("cannot be held") == 1
