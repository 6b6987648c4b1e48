"""The command on the folders of training runs."""

import os

import numpy as np

import shardkeep as sk
from shardkeep._display import tables
from tests.project.test_command import ask, rows, run
from tests.support import runs
from tests.support.oracle import flip, largest_pack, noise


def test_rm_deletes_steps_and_rolls_back_and_a_dry_run_only_lists(path):
    runs.run(path, range(1, 6))
    (path / "4/notes.txt").write_text("mine")
    before = {file: file.stat().st_size for file in path.glob("*/*")}
    planned = ask("rm", path, "--after", 3, "--dry-run")
    ours = {f for f in before if f.parent.name > "3" and f.name != "notes.txt"}
    listed = {f"{step['path']}/{name}" for step in planned["removed"] for name in step["files"]}
    assert (listed, planned["bytes"]) == (set(map(str, ours)), sum(before[f] for f in ours))
    assert "Would remove 1 checkpoint" in run("rm", "-n", path / "1")
    assert "Pass one" in run("rm", path, code=3)
    assert "no step 9" in run("rm", path, "--after", 9, code=3)
    run("rm", path / "1", path / "9", code=3)
    assert set(path.glob("*/*")) == set(before)

    assert ask("rm", path, "--after", 3) == planned | {"dry_run": False}
    assert "Removed 2 checkpoints" in run("rm", path / "1", path / "2")
    assert sorted(os.listdir(path)) == ["3", "4", "run.shardkeep"]
    assert os.listdir(path / "4") == ["notes.txt"]
    assert [step["state"] for step in ask("ls", path)["steps"]] == ["committed", "other"]


def test_verify_takes_every_step_of_a_run_and_show_its_latest(path):
    runs.run(path, [1, 2, 3])
    sk.Checkpointer(path).add_metrics(3, {"val": 0.5})
    assert "3 of 3 steps whole" in run("verify", path)
    flip(largest_pack(path / "2"), 10)
    found = ask("verify", path, code=1)
    assert [(s["step"], s["ok"]) for s in found["steps"]] == [(1, True), (2, False), (3, True)]
    shown = ask("show", path)
    assert (shown["path"], shown["metrics"]) == (str(path / "3"), {"val": 0.5})
    assert ask("ls", path)["steps"][2]["metrics"] == {"val": 0.5}


def test_show_folds_repeated_layers_as_the_packages_tables_do(path):
    layers = {n: {"q": np.ones(2), "mlp1": np.ones(3 if n in (5, 6) else 4)} for n in range(60)}
    sk.save(path, {"layers": layers, "é07": 1})
    leaves = [tables.Row([leaf.name, leaf.shape]) for leaf in sk.describe(path).leaves]
    names = [row.cells[0] for row in tables.fold(leaves)]
    assert "layers/{0..4,7..59}/mlp1 \N{MULTIPLICATION SIGN}58" in names
    lines = rows(run("show", path))[3:]
    assert all(line.startswith(f"{name} ") for line, name in zip(lines, names, strict=True))
    assert len(rows(run("show", path, "--all"))[3:]) == len(ask("show", path)["leaves"]) == 121


def test_ls_counts_shared_packs_once(path):
    with sk.Checkpointer(path, incremental=True) as ckpt:
        for step in range(3):
            ckpt.save(step, {"frozen": noise((100_000,)), "step": step})
    files = [file.stat() for file in path.glob("*/*")]
    listing = ask("ls", path)
    assert listing["disk_bytes"] == sum({file.st_ino: file.st_size for file in files}.values())
    assert listing["disk_bytes"] < sum(step["stored_bytes"] for step in listing["steps"]) / 2
    own = sum(file.st_size for file in files if file.st_nlink == 1)
    assert sum(step["own_bytes"] for step in listing["steps"]) == own
    assert "on disk" in run("ls", path)


def test_clean_removes_side_files_that_mean_nothing_any_more(path):
    runs.run(path, [1])
    sk.Checkpointer(path).add_metrics(1, {"val": 1})
    (metrics,) = path.glob("1/*.metrics")
    (path / "2").mkdir()
    hold = path / f"1/{metrics.name[:32]}-{1:016x}-1-{0:016x}.hold"
    stale = [hold, path / "2" / metrics.name, metrics.with_suffix(".metrics.__lock")]
    for file in stale:
        file.touch()
        os.utime(file, (0, 0))
    assert {file["path"] for file in ask("clean", path)["debris"]} == set(map(str, stale))
    assert (sorted(os.listdir(path)), metrics.exists()) == (["1", "run.shardkeep"], True)
