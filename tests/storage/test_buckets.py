"""What works on a local path works on s3://, gs:// and az://."""

import functools
import os
import pathlib
import re
import subprocess
import sys

import flax.serialization
import numpy as np
import pytest
import safetensors.numpy

import shardkeep as sk
from tests.support import buckets, old_orbax, proxy as faults, scripts
from tests.support.jobs import Job, spread
from tests.support.oracle import (
    abstract,
    assert_bits,
    assert_same,
    flip,
    largest_pack,
    noise,
    sharded,
)
from tests.support.paths import ROOT

pytestmark = [pytest.mark.bucket, pytest.mark.engine]


MIB = 1 << 20


@pytest.fixture(scope="module", params=["s3", "gs", "az"])
def fresh(request):
    if request.param == "s3":
        yield functools.partial(buckets.S3Prefix.fresh, request.getfixturevalue("s3_endpoint"))
    elif request.param == "az":
        yield functools.partial(buckets.azure_prefix, request.getfixturevalue("azure_endpoint"))
    else:
        with buckets.gcs_server() as endpoint:
            yield functools.partial(buckets.gcs_prefix, endpoint)


@pytest.fixture
def cloud(fresh):
    return fresh()


@pytest.fixture(scope="session")
def conformance():
    """The program of the suite that the local store passes too."""
    program = ROOT / "target/conformance"
    if not program.exists():
        pytest.skip("`make conformance` builds the suite")
    return program


def test_the_store_passes_the_conformance_suite(cloud, conformance):
    suite = subprocess.run(
        [conformance, "--ignored"],
        env=os.environ | cloud.env | {"SHARDKEEP_TEST_URL": cloud.url},
        capture_output=True,
        text=True,
    )
    assert suite.returncode == 0, suite.stdout + suite.stderr
    assert re.search(r"ok\. [1-9]\d+ passed", suite.stdout)


def test_a_tree_is_saved_replaced_shared_and_resharded(cloud):
    tree = {"w": noise((1024, 2400)), "step": 7, "name": "größe"}
    cloud.save("a b", {"old": noise((9,))})
    with pytest.raises(sk.AlreadyExistsError, match="already a checkpoint"):
        cloud.save("a b", tree)
    cloud.save("a b", tree, overwrite=True, metadata={"lr": 0.1})
    assert sk.describe(cloud / "a b", storage_options=cloud.options).metadata == {"lr": 0.1}
    tree["extra"] = noise((100,))
    report = cloud.save("next", tree, base=cloud / "a b")
    assert report.written_bytes < 20_000 < 9 * MIB < report.stored_bytes
    cloud.save("a b", 0, overwrite=True)
    sk.verify(cloud / "next", storage_options=cloud.options)
    assert_same(cloud.load("next"), tree)
    like = {"w": abstract(tree["w"], sharded([None, "x"]))}
    assert_bits(cloud.load("next", like, extra="ignore")["w"], tree["w"])
    with pytest.raises(sk.NotFoundError, match="/nex does not exist"):
        cloud.load("nex")


def test_a_run_keeps_what_its_policy_says_and_resumes(cloud, monkeypatch):
    for name, value in cloud.env.items():
        monkeypatch.setenv(name, value)
    frozen, keep = noise((256, 256)), [sk.Last(2), sk.Best(1, "loss")]
    with sk.Checkpointer(cloud.url, keep=keep, incremental=True) as ckpt:
        assert ckpt.restore_or(0) == (0, None)
        for step, loss in enumerate([3.0, 1.0, 2.0, 4.0, 5.0, 6.0]):
            ckpt.save(step, {"frozen": frozen, "step": step}, metrics={"loss": loss})
    with sk.Checkpointer(cloud.url) as ckpt:
        assert ckpt.steps() == [1, 4, 5]
        state, last = ckpt.restore_or({"frozen": np.zeros_like(frozen), "step": 0})
    assert last == 5
    assert_same(state, {"frozen": frozen, "step": 5})


def test_a_key_is_taken_as_it_is_written(cloud):
    name, tree = " a%20#b?c+d&<e>'\"é日本=;[f]{g}*~^|` ", {"w": noise((256, 256))}
    options = {"keep": sk.Last(1), "incremental": True, "storage_options": cloud.options}
    with sk.Checkpointer(cloud / name, **options) as ckpt:
        for step in (1, 2):
            ckpt.save(step, tree)
        assert ckpt.steps() == [2]
    assert_same(cloud.load(f"{name}/2"), tree)
    with pytest.raises(sk.NotFoundError, match="does not exist"):
        cloud.load(f"{name}/1")


def test_a_missing_bucket_is_named(cloud):
    url = cloud.url.replace(buckets.BUCKET, "absent")
    for call in (lambda **o: sk.save(url, 1, **o), lambda **o: sk.load(url, **o)):
        with pytest.raises(sk.StorageError, match="the bucket absent does not exist"):
            call(storage_options=cloud.options)


def test_refused_credentials_are_named_but_not_shown(cloud):
    scheme = cloud.url[:2]
    if scheme == "s3" and not buckets.find_tool("weed"):
        pytest.skip("moto takes any credentials")
    name = {"s3": "secret_access_key", "gs": "token", "az": "account_key"}[scheme]
    wrong = cloud.using(**{name: "d3Jvbmcgc2VjcmV0"})
    for call in (lambda: wrong.save("x", 1), lambda: wrong.load("x")):
        with pytest.raises(sk.StorageError, match="the credentials were refused") as caught:
            call()
        assert "d3Jv" not in str(caught.value)
        assert buckets.KEY not in str(caught.value)


def test_a_checkpoint_moves_between_a_bucket_and_a_disk_as_plain_files(s3, tmp_path):
    tree = {"w": noise((300, 300))}
    s3.save("ckpt", tree, metadata={"note": "x"})
    assert_same(sk.load(s3.download("ckpt", tmp_path)), tree)
    for file in tmp_path.iterdir():
        assert buckets.SECRET.encode() not in file.read_bytes()
        assert s3.endpoint.encode() not in file.read_bytes()
    url = s3.upload(tmp_path, "copy")
    for spelling in (url, f"{url}/", pathlib.Path(url)):
        assert_same(sk.load(spelling, storage_options=s3.options), tree)
    report = s3.save("from disk", tree, base=tmp_path)
    assert report.written_bytes == report.stored_bytes


def test_saves_and_deletions_leave_only_the_files_in_use(s3):
    s3.request("PUT", "run/1/notes.txt", b"mine")
    with sk.Checkpointer(s3 / "run", keep=sk.Last(1), storage_options=s3.options) as ckpt:
        for step in (2, 3, 4):
            ckpt.save(step, noise((10,), seed=step))
    s3.save("run/4", noise((10,)), overwrite=True)
    names = [re.sub("[0-9a-f]{32}", "", name) for name in s3.names("run")]
    step = ["4/-p0-0.pack", "4/-p0.index", "4/root.shardkeep"]
    assert names == ["1/notes.txt", *step, "run.shardkeep"]


def test_a_damaged_step_is_set_aside(s3, tmp_path):
    for step in (1, 2):
        sk.save(tmp_path / str(step), noise((64, 64), seed=step))
    flip(largest_pack(tmp_path / "2"), 100)
    with sk.Checkpointer(s3.upload(tmp_path, "run"), storage_options=s3.options) as ckpt:
        with pytest.warns(RuntimeWarning, match=r"now at s3://.*/run/2\.damaged\."):
            state, last = ckpt.restore_or(np.zeros((64, 64), np.float32))
        assert (last, ckpt.steps()) == (1, [1])
        ckpt.save(2, state)
    assert s3.names("run/2.damaged") == sorted(os.listdir(tmp_path / "2"))


@pytest.mark.parametrize("prefix", ["", "checkpoint_"])
def test_a_damaged_orbax_step_stays_and_is_saved_over(s3, prefix):
    want = old_orbax.state()
    for step in (5, 7):
        s3.upload(old_orbax.GOLDEN / "0.11.5/run/7", f"run/{prefix}{step}")
    s3.request("PUT", f"run/{prefix}7/default/manifest.ocdbt", b"damaged")
    before = s3.names(f"run/{prefix}7")
    with sk.Checkpointer(s3 / "run", storage_options=s3.options) as ckpt:
        with pytest.warns(RuntimeWarning, match="Step 7 is damaged"):
            assert_same(ckpt.restore_or(want), (want, 5))
        assert ckpt.steps() == [5]
        ckpt.save(7, want)
        assert ckpt.steps() == [5, 7]
    assert set(s3.names(f"run/{prefix}7")) >= set(before)


def test_a_run_does_not_start_afresh_over_what_it_would_ignore(s3):
    s3.save("one", 1)
    s3.save("named/step_5", 1)
    for name, message in (("one", "is a checkpoint"), ("named", "step_5 looks like a step")):
        ckpt = sk.Checkpointer(s3 / name, storage_options=s3.options)
        with ckpt, pytest.raises(sk.MismatchError, match=message):
            ckpt.restore_or(0)


def test_other_formats_load_from_a_bucket(s3, tmp_path):
    want, flat = old_orbax.state(), {"w": noise((300, 300))}
    s3.upload(old_orbax.GOLDEN / "0.11.5", "orbax")
    assert_same(s3.load("orbax/files"), want)
    assert_bits(s3.load("orbax/files/params.w"), want["params"]["w"])
    before = s3.names("orbax/run/7")
    with sk.Checkpointer(s3 / "orbax/run", keep=sk.Last(1), storage_options=s3.options) as ckpt:
        assert_same(ckpt.restore_or(want), (want, 7))
        ckpt.save(8, want)
        assert ckpt.steps() == [7, 8]
    assert s3.names("orbax/run/7") == before
    with pytest.raises(sk.NotFoundError, match="Pass one, such as"):
        s3.load("orbax/run")

    for folder in ("hub", "flax"):
        (tmp_path / folder).mkdir()
    safetensors.numpy.save_file(flat, tmp_path / "hub/model.safetensors")
    (tmp_path / "flax/state.msgpack").write_bytes(flax.serialization.to_bytes(flat))
    s3.upload(tmp_path, "files")
    for name in ("hub", "hub/model.safetensors", "flax", "flax/state.msgpack"):
        assert_same(s3.load(f"files/{name}"), flat)


def test_a_conversion_goes_from_one_cloud_to_another(s3, cloud, monkeypatch):
    for name, value in (s3.env | cloud.env).items():
        monkeypatch.setenv(name, value)
    tree = {"w": noise((100, 100)), "b": noise((3,))}
    source = s3 / "source"
    sk.save(source, tree)
    for to in ("orbax", "safetensors", "shardkeep"):
        sk.convert(source, cloud / to, to=to)
        source = cloud / to
    loaded = sk.load(source)
    assert_same({name: loaded[name] for name in tree}, tree)


def test_requests_follow_bytes_and_not_leaves(s3):
    values = noise((8000, 1024))
    many = {f"leaf{i}": row for i, row in enumerate(values)}
    with faults.Proxy(s3.endpoint) as proxy:
        s3.behind(proxy).save("many", many)
        assert len(proxy.log) < 20, proxy.log
        proxy.log.clear()
        loaded = s3.behind(proxy).load("many")
        assert len(proxy.log) < 20, proxy.log
        assert_bits(np.stack([loaded[name] for name in many]), values)
        proxy.log.clear()
        assert_bits(s3.behind(proxy).load("many", select="leaf5000")["leaf5000"], values[5000])
    spans = [re.findall(r"\d+", request.headers["range"]) for request in proxy.log]
    assert sum(int(last) - int(first) for first, last in spans) < 2 * MIB


@pytest.mark.parametrize("use_zarr3", [False, True])
def test_requests_for_an_orbax_checkpoint_follow_its_files(s3, tmp_path, use_zarr3):
    import orbax.checkpoint as ocp

    tree = {f"leaf{i}": noise((1024,), seed=i) for i in range(60)}
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_zarr3=use_zarr3)).save(tmp_path / "a", tree)
    s3.upload(tmp_path / "a", "a")
    with faults.Proxy(s3.endpoint) as proxy:
        loaded = s3.behind(proxy).load("a")
    assert_same({name: loaded[name] for name in tree}, tree)
    assert len(proxy.log) < 12 + 4 * len({request.path for request in proxy.log})


def test_many_processes_save_and_load(s3):
    def work(rank, url, options):
        value = noise((512, 1024))
        with sk.Checkpointer(url, keep=sk.Last(1), incremental=True, storage_options=options) as c:
            for step in (1, 2):
                c.save(step, {"w": spread(value, ["x"]), "step": step})
            state, last = c.restore_or({"w": spread(value * 0, [None, "x"]), "step": 0})
        for shard in state["w"].addressable_shards:
            assert_bits(np.asarray(shard.data), value[shard.index])
        return last

    with Job(2, devices=1) as job:
        assert job.run(work, s3.url, s3.options) == [2, 2]
    assert [name.split("/")[0] for name in s3.names()] == ["2"] * 5 + ["run.shardkeep"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_threads_start_late_and_survive_a_fork_and_memory_stays_within_its_limit(s3, monkeypatch):
    monkeypatch.setattr(scripts, "ENVIRONMENT", scripts.ENVIRONMENT | s3.env)
    script = """
        import contextlib, pathlib
        from tests.support.scripts import growth

        def threads():
            names = ""
            for task in pathlib.Path("/proc/self/task").iterdir():
                with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                    names += (task / "comm").read_text()
            return names

        url = sys.argv[1]
        assert "sk-" not in threads()
        sk.save(f"{url}/parent", np.arange(100_000))
        assert "sk-network" in threads()
        if (child := os.fork()) == 0:
            sk.save(f"{url}/child", sk.load(f"{url}/parent") + 1)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        assert np.array_equal(sk.load(f"{url}/child"), np.arange(100_000) + 1)

        array, limit = np.arange(32 << 20, dtype=np.uint32), {"memory_limit": 48 << 20}
        print(growth(lambda: sk.save(f"{url}/large", array, compression="none", **limit)))
        print(growth(lambda: sk.load(f"{url}/large", **limit)) - 128)
    """
    out, _ = scripts.run(script, s3.url)
    saving, loading = map(int, out.split())
    assert 0 < saving <= 48
    assert loading <= 48
