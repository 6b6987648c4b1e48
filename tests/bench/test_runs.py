"""Whole runs in processes of their own, and the tables, JSON and charts that come of them."""

import json
import re
import subprocess
import sys
from xml.etree import ElementTree

import psutil
import pytest

from shardkeep.bench import _results
from shardkeep.bench._command import main
from shardkeep.bench._results import Outcome, Quantity, Results
from tests.support.paths import ROOT

pytestmark = [pytest.mark.engine, pytest.mark.processes]


PROBES = """
import dataclasses, os, signal, subprocess, time
import jax
from shardkeep import bench

@dataclasses.dataclass(frozen=True)
class Probe(bench.Options):
    act: str = "count"

@bench.benchmark(Probe)
def probe(context, metrics):
    act, rank = context.options.act, jax.process_index()
    if act == "raise" and rank == 1:
        raise ValueError("only here")
    if act == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if act == "hang":
        print("pids", os.getpid(), subprocess.Popen(["sleep", "300"]).pid, flush=True)
        time.sleep(300)
    print("chatter")
    with metrics.measure("write"), open(context.path / rank, "xb") as file:
        file.write(bytes(1 << 20))
    jax.tree.map(lambda leaf: leaf.delete(), context.pytree)
    metrics.record("id", context.run_id)
    metrics.record("pid", os.getpid())
    metrics.record("index", (rank + 1) * context.repeat_index, combine="sum")
"""


@pytest.fixture
def suite(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "probes.py").write_text(PROBES)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/mine").write_text("stays")

    def write(*acts, also=(), **keys):
        probe = {"benchmark": "probes.py:probe", "options": {"act": acts}}
        checkpoint = {"spec": {"w": {"shape": [8, 8], "sharding": ["devices"]}}}
        keys |= {"checkpoint": checkpoint, "benchmarks": [probe, *also], "folder": "data"}
        (tmp_path / "suite.yaml").write_text(json.dumps(keys | {"cpu_devices": 4, "repeats": 2}))
        return "suite.yaml"

    yield write
    assert [file.name for file in (tmp_path / "data").iterdir()] == ["mine"]


def test_the_manuals_example_runs(tmp_path, monkeypatch, capfd):
    manual = (ROOT / "docs/benchmarking.md").read_text()
    for name, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", manual, re.DOTALL):
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    assert main(["small.yaml", "--folder", "."]) == 0
    assert re.search(
        r"\| compression=float +\| +[\d.]+ µ?s \| +[\d.]+ [KM]iB", capfd.readouterr()[0]
    )
    ignore, file, chart = sorted(tmp_path.glob("bench-results/*"))
    assert ignore.read_text() == "*\n"
    results = json.loads(file.read_text())
    assert [case["status"] for case in results["cases"]] == ["ok"] * 5
    assert results["versions"]["jax"] == sys.modules["jax"].__version__
    assert (results["hardware"]["devices"], results["hardware"]["device_kind"]) == (4, "cpu")
    assert "safetensors" in ElementTree.parse(chart).getroot().itertext()


def test_processes_share_a_run_and_go_on_after_one_fails(suite, capfd):
    built_in = [{"benchmark": name, "repeats": 1} for name in ("save_load", "incremental", "tiers")]
    assert main([suite("raise", "count", also=built_in), "--processes", "2", "--json"]) == 1
    results = json.loads(capfd.readouterr().out)
    failed, counted, *others = results["cases"]
    assert (failed["status"], failed["reason"]) == ("failed", "process 1: ValueError: only here")
    assert [case["status"] for case in others] == ["ok"] * 3
    figures = counted["figures"]
    assert figures["id"]["value"]["processes"] == [results["run_id"]] * 2
    assert figures["index"]["value"]["repeats"] == [0, 3]
    assert 2 << 20 <= figures["write"]["written"]["median"] < 3 << 20
    assert (results["hardware"]["processes"], results["hardware"]["devices"]) == (2, 4)


def test_isolated_cases_have_their_own_process_whose_death_is_reported(suite, capfd):
    assert main([suite("one", "two", "crash", isolate=True), "--json"]) == 1
    one, two, crash = json.loads(capfd.readouterr().out)["cases"]
    assert one["figures"]["pid"] != two["figures"]["pid"]
    assert crash["reason"].startswith("process 0 was killed")


def test_a_terminated_run_keeps_its_finished_cases_and_leaves_no_process(suite, tmp_path):
    command = [sys.executable, "-m", "shardkeep.bench", suite("count", "hang")]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
        seen = ""
        while "1/2" not in seen or "pids" not in seen:
            line = run.stderr.readline()
            assert line, seen
            seen += line
        pids = re.search(r"pids (\d+) (\d+)", seen).groups()
        started = [psutil.Process(int(pid)) for pid in pids]
        run.terminate()
        # Its end means that nothing holds the pipe any more, not even the benchmark's child.
        assert "Interrupted" in run.communicate(timeout=100)[1]
    assert run.returncode == 130
    assert not started[0].is_running()
    (file,) = tmp_path.glob("bench-results/*.json")
    assert [case.label for case in _results.read(file).cases] == ["act=count"]


def test_a_bucket_is_measured_and_left_as_it_was(suite, s3, monkeypatch, capfd):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    s3.request("PUT", "mine", b"stays")
    contenders = {"contender": ["shardkeep", "storage"]}
    also = [{"benchmark": "save_load", "options": contenders}, {"benchmark": "tiers"}]
    file = suite("count", also=also)
    assert (
        main([file, "--folder", s3.url, "--only", "shardkeep", "--only", "storage", "--json"]) == 0
    )
    ours, limit, tiers = json.loads(capfd.readouterr().out)["cases"]
    assert ours["figures"].keys() == {"save", "stall", "save CPU", "cold load", "reshard", "size"}
    assert ours["figures"]["size"]["value"]["median"] > 8 * 8 * 4
    assert (limit["status"], tiers["status"]) == ("skipped", "ok")
    assert s3.names() == ["mine"]


def stored(file, jax, **repeats):
    def case(label, values):
        time = Quantity("s", sorted(values)[len(values) // 2], values, [1.0])
        return Outcome("t", label, {"contender": label}, None, figures={"save": {"time": time}})

    cases = [case(label, values) for label, values in repeats.items()]
    file.write_text(Results("s", 1, "then", {"jax": jax}, {}, None, cases).to_json())
    return str(file)


def test_compare_shows_changes_and_what_else_differs(tmp_path, capsys):
    old = stored(tmp_path / "old", "1.0", a=[4.0, 4.0, 4.1], b=[1.0, 2.0, 3.0])
    new = stored(tmp_path / "new", "2.0", b=[2.0, 2.2, 2.4], a=[2.9, 3.0, 3.1], c=[1.0])
    assert main(["show", new, "--compare", old, "--details"]) == 0
    out = capsys.readouterr().out
    assert re.search(r"\| a \| +3.00 s \(-25%\) \|", out)
    assert re.search(r"\| b \| save +\| +2.20 s \(~\+10%\) \| +2.00 s \| +2.40 s \|", out)
    assert "jax was 1.0, and is 2.0" in out
    assert "t, c was not measured" in out


def test_bars_are_to_scale_and_names_stay_text(tmp_path, capsys):
    name = "[red]<b>&\x1b[2J"
    file = stored(tmp_path / "results", "1", **{name: [1.0], "slow": [4.0]})
    assert main(["show", file, "--chart", str(tmp_path / "chart.svg")]) == 0
    out, chart = capsys.readouterr().out, ElementTree.parse(tmp_path / "chart.svg")
    assert "[red]<b>&" in out and "\x1b" not in out
    assert any(text.startswith("[red]<b>&") for text in chart.getroot().itertext())
    short, long = (float(bar.get("width")) for bar in chart.findall("{*}rect")[1:])
    assert long == 4 * short


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("nonsense", "cannot read the results"),
        ("[]", "lacks"),
        ('{"format": "shardkeep-bench", "version": 2}', "their version is 2"),
        ('{"format": "shardkeep-bench", "version": 1}', "'suite' is missing"),
    ],
)
def test_bad_earlier_results_are_refused_before_anything_runs(suite, capsys, text, complaint):
    with open("old.json", "w") as file:
        file.write(text)
    assert main([suite("crash"), "--compare", "old.json"]) == 2
    assert complaint in capsys.readouterr().err
