"""`hf://` names, against a Hub on loopback."""

import json
import pathlib
import subprocess
import sys

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
from flax.serialization import to_bytes

import shardkeep as sk
from tests.support import hub_mock, torch_files
from tests.support.jobs import Job, spread
from tests.support.oracle import assert_same

pytestmark = pytest.mark.engine

NAME = "owner/model"
URL = f"hf://{NAME}"
W = np.arange(40_000, dtype=np.float32).reshape(200, 200)
TENSORS = {"a": W, "b": -W}
INDEX = "model.safetensors.index.json"
SHARDS = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
COMPANIONS = {
    "config.json": b'{"model_type": "toy"}',
    "tokenizer.json": b"{}",
    "merges.txt": b"a b",
}
CLUTTER = {
    "README.md": b"# A model",
    "pytorch_model.bin": b"the same weights",
    "flax_model.msgpack": to_bytes({"a": W + 1}),
    "consolidated.safetensors": b"the same weights",
    "onnx/model.onnx": b"the same weights",
    "original/consolidated.00.pth": b"the same weights",
    "original/tokenizer.model": b"another tokenizer",
}


def whole(tensors):
    return {"model.safetensors": safetensors.numpy.save(tensors)} | COMPANIONS


def in_shards():
    shards = {file: safetensors.numpy.save({name: TENSORS[name]}) for name, file in SHARDS.items()}
    return shards | {INDEX: json.dumps({"weight_map": SHARDS}).encode()} | COMPANIONS


def go_offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def command(*words, code=0):
    done = subprocess.run(
        [sys.executable, "-m", "shardkeep", *map(str, words)], capture_output=True, text=True
    )
    assert done.returncode == code, done.stderr
    return done.stderr if code else done.stdout


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.filterwarnings("ignore:.*checksum")
def test_every_call_reads_a_name_and_only_one_copy_of_the_weights_is_fetched(hub, path):
    hub.publish(NAME, in_shards() | CLUTTER)
    assert_same(sk.load(URL), TENSORS)
    assert_same(sk.open(URL)["b"][3], -W[3])
    assert [leaf.name for leaf in sk.describe(pathlib.Path(URL)).leaves] == ["a", "b"]
    sk.verify(URL)
    sk.convert(URL, path)
    assert_same(sk.load(path), TENSORS)
    assert sorted(hub.downloads) == sorted([*SHARDS.values(), INDEX, "config.json"])


def test_without_safetensors_pytorchs_copy_is_the_model_and_the_template(hub, tmp_path, path):
    weights = torch_files.save(tmp_path / "weights", TENSORS).read_bytes()
    files = {"pytorch_model.bin": weights, "flax_model.msgpack": to_bytes({"kernel": W})}
    hub.publish(NAME, files | COMPANIONS)
    assert_same(sk.load(URL), TENSORS)
    assert sorted(hub.downloads) == ["config.json", "pytorch_model.bin"]
    assert_same(sk.load(f"{URL}/flax_model.msgpack"), {"kernel": W})
    sk.convert(URL, path, template=URL)
    assert contents(path).keys() == {"model.safetensors", *COMPANIONS}
    assert_same(sk.load(path), TENSORS)


def test_a_revision_is_a_branch_a_commit_or_a_pull_request(hub):
    first = hub.publish(NAME, whole({"a": W}))
    assert_same(sk.load(f"hf://models/{NAME}"), {"a": W})
    for number, branch in enumerate(["main", "refs/pr/7", "team/idea"], start=1):
        hub.publish(NAME, whole({"a": W + number}), branch)
    for number, revision in enumerate([f"@{first}", "", "@refs/pr/7", "@team%2Fidea/"]):
        assert_same(sk.load(URL + revision), {"a": W + number})


def test_a_path_names_a_file_or_a_folder_of_any_format(hub, tmp_path):
    sk.save(tmp_path / "steps/5", TENSORS)
    sk.convert(TENSORS, tmp_path / "orbax", to="orbax")
    sk.convert(TENSORS, tmp_path / "lora/adapter_model.safetensors")
    (tmp_path / "lora/adapter_config.json").write_text("{}")
    (tmp_path / "flax_model.msgpack").write_bytes(to_bytes({"a": W}))
    np.savez(tmp_path / "weights[1].npz", **TENSORS)
    hub.publish(NAME, tmp_path)
    assert_same(sk.load(f"{URL}@main/lora/adapter_model.safetensors"), TENSORS)
    assert sorted(hub.downloads) == ["lora/adapter_config.json", "lora/adapter_model.safetensors"]
    for inside in ["lora", "steps/5", "orbax/", "weights[1].npz"]:
        assert_same(sk.load(f"{URL}/{inside}"), TENSORS)
    assert_same(sk.load(URL), {"a": W})


@pytest.mark.parametrize(
    ("url", "error", "words"),
    [
        ("hf://owner/typo", sk.NotFoundError, "no model of this name.*HF_TOKEN"),
        (f"{URL}@typo", sk.NotFoundError, "no such branch"),
        (f"{URL}@{'0' * 40}", sk.NotFoundError, "no such branch"),
        (f"{URL}/typo", sk.NotFoundError, "no such file or folder"),
        (f"{URL}/../..", sk.NotFoundError, "no such file or folder"),
        (f"{URL}/onnx", sk.NotFoundError, "no model in a known format.*model.onnx"),
        (URL, sk.NotFoundError, "several models.*ema.safetensors, raw.safetensors"),
        (f"hf://datasets/{NAME}", sk.UnsupportedError, "only the Hub's models"),
        ("hf://", sk.MismatchError, "OWNER/NAME"),
        ("hf://owner/a--b", sk.MismatchError, "a--b"),
    ],
)
def test_a_wrong_name_says_what_is_wrong_and_fetches_nothing(hub, url, error, words):
    hub.publish(NAME, dict.fromkeys(["ema.safetensors", "raw.safetensors", "onnx/model.onnx"], b""))
    with pytest.raises(error, match=words):
        sk.load(url)
    assert hub.downloads == []


def test_a_gated_model_needs_the_token(hub, monkeypatch, path):
    hub.publish(NAME, whole(TENSORS))
    hub.gated.add(NAME)
    with pytest.raises(sk.StorageError, match=r"is gated.*hf auth login"):
        sk.load(URL)
    monkeypatch.setenv("HF_TOKEN", hub_mock.TOKEN)
    sk.convert(TENSORS, path, template=URL)
    assert_same(sk.load(URL), TENSORS)


def test_a_missing_package_names_the_extra(hub, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(sk.UnsupportedError, match=r"shardkeep\[hub\]"):
        sk.load(URL)


def test_the_hub_is_no_target(hub):
    hub.publish(NAME, whole(TENSORS))
    for write in [
        lambda: sk.save(URL, TENSORS),
        lambda: sk.convert(URL, f"{URL}-2"),
        lambda: sk.Checkpointer(URL),
    ]:
        with pytest.raises(sk.UnsupportedError, match="cannot be a target"):
            write()
    assert hub.lookups == 0


def test_offline_the_cache_serves_what_it_has_whole(hub, monkeypatch, path):
    hub.publish(NAME, in_shards())
    hub.publish("owner/other", whole(TENSORS))
    sk.load(URL)
    go_offline(monkeypatch)
    assert_same(sk.load(URL), TENSORS)
    with pytest.raises(sk.StorageError, match="HF_HUB_OFFLINE"):
        sk.load("hf://owner/other")
    # The tokenizer was never fetched.
    with pytest.raises(sk.StorageError, match="HF_HUB_OFFLINE"):
        sk.convert(TENSORS, path, template=URL)


def test_offline_a_cache_that_transformers_filled_gives_weights_but_no_template(
    hub, monkeypatch, path
):
    hub.publish(NAME, whole(TENSORS))
    for file in ["config.json", "model.safetensors"]:
        huggingface_hub.hf_hub_download(NAME, file)
    go_offline(monkeypatch)
    assert_same(sk.load(URL), TENSORS)
    with pytest.raises(sk.StorageError, match="HF_HUB_OFFLINE"):
        sk.convert(TENSORS, path, template=URL)


def test_a_template_costs_only_the_headers_of_its_weights(hub, path):
    # Its header is longer than the first request.
    many = {f"{'x' * 100}.{number}": W[0] for number in range(600)}
    files = in_shards() | CLUTTER
    hub.publish(NAME, files | {SHARDS["b"]: safetensors.numpy.save(many | {"b": W})})
    with pytest.raises(sk.MismatchError, match=r"b: has the shape \[200\], and \[200, 200\]"):
        sk.convert(many | {"a": W, "b": W[0]}, path, template=URL)
    sk.convert(many | TENSORS, path, template=URL)
    assert sorted(hub.downloads) == sorted([*COMPANIONS, INDEX])
    written = contents(path)
    tensors = safetensors.numpy.load(written.pop("model.safetensors"))
    assert tensors.keys() == {*many, *TENSORS}
    assert_same(tensors["b"], -W)
    assert written == COMPANIONS
    assert_same(sk.load(URL, select="a"), {"a": W})


@pytest.mark.processes
def test_listing_a_model_costs_only_the_headers_of_its_weights(hub):
    hub.publish(NAME, in_shards() | CLUTTER)
    leaves = sk.describe(URL).leaves
    assert [(leaf.name, leaf.shape) for leaf in leaves] == [("a", W.shape), ("b", W.shape)]
    assert f"{URL}: safetensors, 2 leaves" in command("show", URL)
    assert sorted(hub.downloads) == ["config.json", INDEX]
    rows = json.loads(command("show", URL, "--stats", "--json"))["leaves"]
    assert rows[0]["max"] == W.max()


@pytest.mark.processes
def test_the_command_reads_names_too(hub, tmp_path):
    hub.publish(NAME, in_shards() | CLUTTER)
    sk.save(tmp_path / "ours", TENSORS)
    command("convert", tmp_path / "ours", tmp_path / "served", "--template", URL)
    assert sorted(hub.downloads) == sorted([*COMPANIONS, INDEX])
    assert "0 differences in 2 leaves" in command("diff", URL, tmp_path / "served")
    command("cp", URL, tmp_path / "copy")
    assert contents(tmp_path / "copy") == in_shards()
    assert not any(file.is_symlink() for file in (tmp_path / "copy").iterdir())
    assert "no model of this name" in command("verify", "hf://owner/typo", code=3)
    assert "cannot be a target" in command("cp", tmp_path / "ours", URL, code=6)


@pytest.mark.processes
def test_cp_takes_a_file_or_a_checkpoint_of_any_format_out_of_the_cache(hub, tmp_path):
    sk.save(tmp_path / "in/native", TENSORS)
    sk.convert(TENSORS, tmp_path / "in/orbax", to="orbax")
    sk.convert(TENSORS, tmp_path / "in/one.safetensors")
    hub.publish(NAME, tmp_path / "in")
    for name in ["native", "orbax", "one.safetensors"]:
        command("cp", f"{URL}/{name}", tmp_path / name)
        assert_same(sk.load(tmp_path / name), TENSORS)


def load_with_own_cache(rank, endpoint, folder):
    with pytest.MonkeyPatch.context() as monkeypatch:
        hub_mock.direct(monkeypatch, endpoint, folder / str(rank))
        loaded = sk.load(URL, {"a": spread(W)})
    return np.asarray(loaded["a"].addressable_data(0))


@pytest.mark.processes
def test_all_processes_take_one_commit_of_a_branch_that_moves(hub, tmp_path):
    hub.publish(NAME, whole({"a": W}))
    answer = hub.answer

    def answer_and_move_on(request):
        reply = answer(request)
        hub.publish(NAME, whole({"a": W + hub.lookups}))
        return reply

    hub.answer = answer_and_move_on
    with Job(2, devices=1) as job:
        assert_same(job.run(load_with_own_cache, hub.endpoint, tmp_path), [W, W])
    assert hub.lookups == 1
