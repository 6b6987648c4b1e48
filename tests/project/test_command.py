"""The `shardkeep` command as the package runs it, with NumPy as the oracle of its figures."""

import datetime
import json
import math
import os
import pty
import shutil
import signal
import subprocess
import sys
import time

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import shardkeep as sk
from tests.support import scripts
from tests.support.oracle import (
    DTYPES,
    assert_bits,
    flip,
    largest_pack,
    noise,
    sharded,
    size_of,
    weights,
)
from tests.support.paths import DATA

pytestmark = [pytest.mark.engine, pytest.mark.processes]


COMMAND = [sys.executable, "-m", "shardkeep"]
GOLDEN = DATA / "golden/v1/0"
HOSTILE = "\x1b[2J\n\x9b\u202e"


def start(*words, **options):
    usual = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": scripts.ENVIRONMENT}
    return subprocess.Popen([*COMMAND, *map(str, words)], encoding="utf-8", **usual | options)


def run(*words, code=0):
    """Standard output and standard error, together."""
    with start(*words, stderr=subprocess.STDOUT) as process:
        output = process.communicate()[0]
    assert process.returncode == code, output
    return output


def ask(*words, code=0):
    with start(*words, "--json") as process:
        out, err = process.communicate()
    assert process.returncode == code, err
    return json.loads(out, parse_constant=pytest.fail)


def by_name(entries):
    return {entry.pop("name"): entry for entry in entries}


def data_size(folder):
    return size_of(folder) - (folder / "root.shardkeep").stat().st_size


def rows(output):
    return [" ".join(line.split()) for line in output.splitlines()]


def test_it_imports_neither_numpy_nor_jax():
    words = [sys.executable, "-X", "importtime", "-m", "shardkeep", "show", GOLDEN]
    done = subprocess.run(
        words, env=scripts.ENVIRONMENT, capture_output=True, text=True, check=True
    )
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "shardkeep._engine" in imported
    assert not imported & {"numpy", "jax", "rich", "ml_dtypes"}


@pytest.mark.parametrize("name", ["ls", "show", "verify", "diff", "convert", "rm", "clean"])
def test_each_subcommand_has_help_json_and_exit_codes(name, path):
    assert "--json" in run(name, "--help")
    assert "Usage" in run(name, code=2)
    paths = [path] * (2 if name in ("diff", "convert") else 1)
    error = ask(name, *paths, code=3)["error"]
    assert error["kind"] == "not_found" and f"{path} does not exist" in error["message"]


def test_ls_lists_steps_with_sizes_dates_and_metrics(path):
    with sk.Checkpointer(path) as saver:
        for step, loss in [(5, 0.25), (20, math.nan), (100, 1.0)]:
            saver.save(step, {"w": weights((256,))}, metrics={"loss": loss})
    flip(path / "100/root.shardkeep", 80)
    (path / "200").mkdir()
    steps = ask("ls", path)["steps"]
    states = [(5, "committed"), (20, "committed"), (100, "damaged"), (200, "unfinished")]
    assert [(step["step"], step["state"]) for step in steps] == states
    assert [step["metrics"] for step in steps[:2]] == [{"loss": 0.25}, {"loss": "nan"}]
    assert (steps[0]["nbytes"], steps[0]["stored_bytes"]) == (1024, data_size(path / "5"))
    saved = datetime.datetime.fromisoformat(steps[0]["created"]).timestamp()
    assert abs(saved - (path / "5/root.shardkeep").stat().st_mtime) < 100
    lines = rows(run("ls", path))
    assert lines[1].startswith("5 1.00 KiB") and lines[1].endswith("shardkeep loss=0.25")
    assert lines[3:] == ["100 damaged", "200 unfinished"]
    assert "shardkeep show" in run("ls", path / "5", code=6)
    assert ask("ls", path / "200") == {"steps": []}


def test_ls_show_and_verify_read_an_orbax_run(path):
    import jax
    import orbax.checkpoint as ocp

    state = {"w": jax.device_put(weights((16, 8)), sharded(("x",)))}
    options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["loss"])
    with ocp.CheckpointManager(path, options=options) as manager:
        manager.save(3, args=ocp.args.StandardSave(state), metrics={"loss": 0.5})
    (step,) = ask("ls", path)["steps"]
    assert (step["step"], step["format"], step["metrics"]) == (3, "orbax", {"loss": 0.5})
    (leaf,) = ask("show", path / "3/default")["leaves"]
    assert leaf["grid"] == [8, 1] and leaf["sharding"] == "P('x') on x=8"
    assert "checksum" in run("verify", path / "3")


def test_show_lists_each_leaf(path):
    import jax

    w = jax.device_put(weights((16, 8), ml_dtypes.bfloat16), sharded(("x", "y"), (4, 2)))
    tree = {"params": [w, None], "step": 3, "key": jax.random.key(0), "note": "é" * 5000}
    sk.save(path, tree, metadata={"lr": [0.1, math.inf]})
    shown = ask("show", path)
    assert (shown["format"], shown["metadata"]) == ("shardkeep", {"lr": [0.1, "inf"]})
    assert (shown["nbytes"], shown["stored_bytes"]) == (256 + 8 + 10_000, data_size(path))
    leaves = by_name(shown["leaves"])
    sharding = "P('x', 'y') on x=4, y=2"
    assert leaves["params/0"].pop("sharding") == sharding
    assert leaves["params/0"] == {
        "dtype": "bfloat16",
        "shape": [16, 8],
        "nbytes": 256,
        "grid": [4, 2],
        "nonfinite": 0,
    }
    assert leaves["step"] == {"dtype": "int", "shape": [], "nbytes": 0, "value": 3, "nonfinite": 0}
    assert (leaves["key"]["prng"], leaves["note"]["dtype"]) == ("threefry2x32", "str")
    lines = rows(run("show", path, "--select", "params/*", "--select", "step"))
    assert lines[-2:] == [f"params/0 bfloat16[16, 8] 256 B {sharding}", "step int 3"]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_stats_agree_with_numpy_for_every_dtype(path):
    tree = {dtype.name: noise((40, 25), dtype) for dtype in DTYPES}
    tree["large"] = noise((900, 700))
    tree["special"] = np.array([np.nan, np.inf, -np.inf])
    tree["empty"] = np.zeros((0, 2), np.int8)
    sk.save(path, tree | {"text": "a"})
    leaves = by_name(ask("show", path, "--stats", "--memory-limit", "4MiB")["leaves"])
    assert "nan" not in leaves["text"]
    for name, array in tree.items():
        is_whole = "int" in array.dtype.name or array.dtype == bool
        wide = array.astype(complex if "complex" in name else float)
        values = [int(x) for x in array.flat] if is_whole else wide[np.isfinite(wide)].tolist()
        extremes = (min(values), max(values)) if values and "complex" not in name else (None, None)
        want = (*extremes, np.isnan(wide).sum(), np.isinf(wide).sum())
        assert tuple(leaves[name][key] for key in ("min", "max", "nan", "inf")) == want, name


def test_the_grid_shows_each_part_and_its_processes(path):
    import jax

    assert run("show", GOLDEN, "--grid", "sharded").splitlines() == [
        "sharded: int32[4, 12] in 4 parts",
        "P('x', 'y') on x=2, y=2",
        "",
        "         0:6        6:12",
        "    ┌───────────┬───────────┐",
        "0:2 │ process 0 │ process 0 │",
        "    ├───────────┼───────────┤",
        "2:4 │ process 1 │ process 1 │",
        "    └───────────┴───────────┘",
    ]
    array = jax.device_put(np.ones((4, 3, 6, 2)), sharded(("x", None, "y", "z"), (2, 2, 2)))
    sk.save(path, {"w": array, "scalar": np.float32(1), "step": 1})
    parts = [part["ranges"] for part in ask("show", path, "--grid", "w")["parts"]]
    spans = lambda index: [list(s.indices(n)[:2]) for s, n in zip(index, array.shape, strict=True)]  # noqa: E731
    assert parts == [spans(shard.index) for shard in array.addressable_shards]
    drawing = run("show", path, "--grid", "w")
    assert "[2:4, 0:3, rows, columns]" in drawing and drawing.count("process 0") == 8
    assert "│ process 0 │" in run("show", path, "--grid", "scalar")
    assert "no array" in run("show", path, "--grid", "step", code=6)
    assert "like it: scalar" in run("show", path, "--grid", "scal", code=6)


def test_verify_lists_damage(path):
    sk.save(path, {"a": weights((1000,))})
    assert ask("verify", path)["ok"]
    flip(largest_pack(path), 10)
    assert "a [0:1000] fails its checksum" in ask("verify", path, code=1)["damage"]
    assert "`shardkeep verify`" in run("show", path, "--stats", code=5)


def test_diff_finds_each_kind_of_difference(path, tmp_path):
    w = weights((30, 20))
    pairs = {
        "same": (noise((9,)), noise((9,)), None, None),
        "values": (w, w * 2, "values", float(np.abs(w).max())),
        "dtype": (w, w.astype("f2"), "dtype", np.abs(w.astype(float) - w.astype("f2")).max()),
        "shape": (w, w.T, "shape", None),
        "nan": (np.array([np.nan, 0]), np.array([1.0, 9]), "values", "nan"),
        "zero": (np.array(0.0), np.array(-0.0), "values", 0),
        "wide": (np.array([2**62]), np.array([2**62 + 1]), "values", 1),
        "complex": (np.array([3 + 4j]), np.array([0j]), "values", 5),
        "step": (10, 25, "values", 15),
        "text": ("a", "a" * 5000, "values", None),
        "type": (1, 1.0, "type", None),
        "none": (None, {}, "type", None),
    }
    a, b = ({name: pair[side] for name, pair in pairs.items()} for side in (0, 1))
    sk.save(path, a | {"ours": 1, "nested": [1]})
    sk.save(tmp_path / "b", b | {"theirs": w, "nested": (1,)})
    found = by_name(ask("diff", path, tmp_path / "b", code=1)["differences"])
    want = {name: pair[2:] for name, pair in pairs.items() if pair[2]}
    want |= {
        "ours": ("only_in_a", None),
        "theirs": ("only_in_b", None),
        "nested/0": ("nesting", None),
    }
    assert {name: (x["change"], x["largest_difference"]) for name, x in found.items()} == want
    assert found["values"]["elements"] == w.size
    assert "step values int 10 int 25 1 15" in rows(run("diff", path, tmp_path / "b", code=1))
    assert run("diff", path, tmp_path / "b", "--select", "same") == "0 differences in 1 leaf\n"
    assert "(absent)" in run("diff", path, tmp_path / "b", "--select", "theirs", code=1)


def test_diff_reads_only_the_tiles_whose_hashes_differ(path, tmp_path):
    w = weights((1024, 1024))
    sk.save(path, {"w": w})
    sk.save(tmp_path / "same", {"w": w})
    for pack in (tmp_path / "same").glob("*.pack"):
        pack.unlink()
    assert ask("diff", path, tmp_path / "same")["equal"]
    w[700, 3] += 1
    sk.save(tmp_path / "other", {"w": w})
    report = ask("diff", path, tmp_path / "other", code=1)
    assert (report["bytes_read"], report["differences"][0]["elements"]) == (2 << 20, 1)


def test_diff_matches_leaves_across_formats_and_shardings(path, tmp_path):
    import jax

    w, file = weights((64, 8)), tmp_path / "w.safetensors"
    sk.save(path, {"a": [jax.device_put(w, sharded(("x",))), None], "step": 3})
    sk.save(tmp_path / "whole", {"a": [w, None], "step": 3})
    safetensors.numpy.save_file({"step": np.array(3), "a/0": w}, file)
    assert ask("diff", path, file)["equal"] and ask("diff", path, tmp_path / "whole")["equal"]


def test_convert_passes_on_its_options(path, tmp_path):
    w, hub = weights((30, 20)), tmp_path / "hub"
    sk.save(path, {"params": {"a": w, "b": w * 1e7}, "note": "unfit"})
    words = ["convert", path, hub, "--to", "safetensors", "--dtype", "float16"]
    assert "note: a string" in run(*words, code=6)
    words += ["--select", "params/*", "--rename", "/", ".", "--rename", "^params", "model"]
    assert "--casting unsafe" in run(*words, code=6)
    words += ["--casting", "unsafe", "--max-shard-size", "1.5kB", "--metadata", '{"format": "pt"}']
    assert ask(*words) == {"format": "safetensors", "nbytes": 2400, "stored_bytes": size_of(hub)}
    with safetensors.safe_open(hub / "model-00001-of-00002.safetensors", "np") as file:
        assert_bits(file.get_tensor("model.a"), w.astype(np.float16))
        assert file.metadata() == {"format": "pt"}
    assert "--overwrite" in run(*words, code=4)
    run(*words, "--overwrite")
    run("convert", hub, tmp_path / "one.safetensors")
    assert len(safetensors.numpy.load_file(tmp_path / "one.safetensors")) == 2
    assert "500MB" in run("convert", path, hub, "--memory-limit", "much", code=2)


def test_advice_is_spelt_as_flags_and_names_are_left_alone(path, tmp_path):
    target = tmp_path / "Pass overwrite=True"
    sk.save(path, {"text": "a"}, metadata={"blob": b"a"})
    sk.save(target, 1)
    message = run("convert", path, target, code=4)
    assert f"{target} is already a checkpoint. Pass --overwrite to replace it." in message
    message = run("convert", path, tmp_path / "m.safetensors", code=6)
    assert "Use --select" in message
    assert "Pass --metadata '{}'" in message


def test_verbose_logs_to_standard_error(path, tmp_path):
    sk.save(path, {"w": np.ones(2)})
    with start("convert", path, tmp_path / "m.safetensors", "--verbose", "--json") as process:
        out, err = process.communicate()
    assert json.loads(out)["format"] == "safetensors"
    assert "opened a checkpoint" in err
    assert "converting" in err
    assert "opened" not in run("show", path)


def test_metadata_for_a_conversion_keeps_its_numbers_exact(path, tmp_path):
    metadata = {"seed": 3**70, "best": -math.inf}
    sk.save(path, {"step": 1})
    run("convert", path, tmp_path / "new", "--metadata", json.dumps(metadata))
    assert sk.describe(tmp_path / "new").metadata == metadata
    assert "an object" in run("convert", path, tmp_path / "no", "--metadata", "[1]", code=2)


def test_storage_options_reach_a_bucket(path, s3):
    options = [f"--storage-option={name}={value}" for name, value in s3.options.items()]
    sk.save(path, {"w": weights((30, 20))})
    run("convert", path, s3 / "run/4", *options)
    assert [step["step"] for step in ask("ls", s3 / "run", *options)["steps"]] == [4]
    assert ask("diff", path, s3 / "run/4", *options)["equal"]
    kept = s3.names("run")
    for name, contents in (".discarded", b""), ("-p0-0.pack", b"old"):
        s3.request("PUT", f"run/3/{'a' * 32}{name}", contents)
    assert (ask("clean", s3 / "run", *options)["bytes"], s3.names("run")) == (3, kept)
    assert "secret" not in run("ls", path, "--storage-option", "secret", code=6)


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """A sparse file of 64 GiB, which no command gets to the end of while a test looks on."""
    file, size = tmp_path_factory.mktemp("endless") / "zeros.safetensors", 1 << 30
    spans = {f"t{i}": [i * size, (i + 1) * size] for i in range(64)}
    tensors = {
        name: {"dtype": "U8", "shape": [size], "data_offsets": at} for name, at in spans.items()
    }
    header = json.dumps(tensors).encode()
    file.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(file, 8 + len(header) + 64 * size)
    yield file
    file.unlink()


def interrupt(source, target, to, number, pattern):
    """Sends a signal to a conversion once it has a file like `pattern`."""
    words = ["convert", source, target, "--to", to, "--compression=none", "--memory-limit=8MB"]
    # Direct I/O would reserve room for all of it.
    with start(*words, env=scripts.ENVIRONMENT | {"SHARDKEEP_DIRECT_IO": "0"}) as process:
        try:
            while not any(target.glob(pattern)):
                assert process.poll() is None, process.communicate()
                time.sleep(0.005)
            process.send_signal(number)
            assert process.communicate() == ("", "")
        finally:
            process.kill()
    assert process.returncode == -number


DATA = {"shardkeep": "*.pack", "orbax": "d/*", "safetensors": "*.partial"}


@pytest.mark.parametrize("to", DATA)
def test_ctrl_c_ends_a_conversion_and_leaves_nothing(endless, path, to):
    interrupt(endless, path, to, signal.SIGTERM if to == "orbax" else signal.SIGINT, DATA[to])
    assert not path.exists()


def test_clean_removes_what_killed_work_left_and_nothing_else(endless, path, tmp_path):
    def files():
        return {str(file) for file in tmp_path.rglob("*") if file.is_file()}

    sk.save(path / "1", {"w": np.ones(3)})
    shutil.copytree(path / "1", path / "copying", ignore=shutil.ignore_patterns("root*"))
    (path / "notes.txt").write_text("mine")
    (path / "link").symlink_to(tmp_path / "elsewhere")
    interrupt(endless, tmp_path / "elsewhere", "shardkeep", signal.SIGKILL, "*.pack")
    (path / "running").mkdir()
    (path / f"running/{'a' * 32}-{'0' * 16}-1.pending").touch()
    (path / f"running/{'a' * 32}-p0-0.pack").touch()
    (path / f".shardkeep-{'0' * 16}.partial").touch()
    kept = files()
    for to, pattern in DATA.items():
        interrupt(endless, path / to, to, signal.SIGKILL, pattern)
        with pytest.raises(sk.NotFoundError):
            sk.load(path / to)
    (path / f"1/{'b' * 32}-p0-0.pack").write_text("replaced")
    (path / f".shardkeep-{'1' * 16}.partial").touch()
    os.utime(path / f".shardkeep-{'1' * 16}.partial", (0, 0))
    before = files()

    planned = ask("clean", path, "--dry-run")
    assert {entry["path"] for entry in planned["debris"]} == before - kept
    assert (files(), planned["busy"]) == (before, [str(path / "running")])
    assert ask("clean", path) == planned | {"dry_run": False}
    assert files() == kept and not any((path / to).exists() for to in DATA)
    assert run("clean", path).endswith("Removed 0 files, 0 B\n")


def test_a_terminal_gets_a_bar_and_ctrl_c_stops_a_read(endless):
    ours, theirs = pty.openpty()
    with start("show", endless, "--stats", "--memory-limit", "8MB", stderr=theirs) as process:
        try:
            os.close(theirs)
            seen = b""
            while b"/64.00 GiB" not in seen:
                seen += os.read(ours, 4096)
            process.send_signal(signal.SIGINT)
            assert process.wait() == -signal.SIGINT
        finally:
            process.kill()
            os.close(ours)


def test_a_closed_pipe_ends_it_quietly():
    ours, theirs = os.pipe()
    os.close(ours)
    with start("show", GOLDEN, stdout=theirs) as process:
        os.close(theirs)
        assert (process.communicate()[1], process.returncode) == ("", 141)


def test_control_characters_never_reach_the_terminal(tmp_path):
    folder = tmp_path / HOSTILE
    with sk.Checkpointer(folder) as saver:
        for step in (1, 2):
            tree = {HOSTILE: np.full(2, step), "text": HOSTILE * step}
            saver.save(step, tree, metrics={HOSTILE: HOSTILE})
    sk.convert(folder / "1", folder / "1", overwrite=True, metadata={HOSTILE: HOSTILE})
    (folder / f"1/{'b' * 32}.discarded").touch()
    for code, *words in [
        (0, "ls", folder),
        (0, "show", folder / "1"),
        (0, "show", folder / "1", "--grid", HOSTILE),
        (0, "verify", folder / "1"),
        (1, "diff", folder / "1", folder / "2"),
        (0, "clean", folder, "--dry-run"),
        (0, "convert", folder / "1", folder / "copy", "--overwrite"),
        (3, "show", folder / "3"),
    ]:
        for output in (run(*words, code=code), run(*words, "--json", code=code)):
            assert output.replace("\n", "").isprintable() and "[2J\n" not in output, output
    assert ask("show", folder / "1")["leaves"][0]["name"] == HOSTILE
