"""Suite files: what they expand to, and what is said of a wrong one."""

import textwrap

import pytest

from shardkeep.bench import _suite, _suite_file
from shardkeep.bench._command import main
from tests.support.paths import ROOT

CHECKPOINT = "checkpoint: {spec: {w: {shape: [8, 8]}}}\n"
SAVE_LOAD = "benchmarks: [{benchmark: save_load}]\n"
MINE = """
from __future__ import annotations
import dataclasses
from shardkeep import bench

@dataclasses.dataclass(frozen=True)
class Mine(bench.Options):
    rate: float = 1.0
    axes: tuple[int, ...] = ()
    fast: bool | list[bool] = dataclasses.field(default_factory=lambda: [False, True])

    def is_valid(self):
        return self.fast or self.rate < 1

@bench.benchmark(Mine)
def mine(context, metrics): ...
"""


@pytest.fixture
def write(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)

    def write(text, name="suite.yaml", encoding="utf-8"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text), encoding)
        return tmp_path / name

    return write


def parse(file):
    return _suite.parse(_suite_file.read(file))


def test_lists_are_swept_on_every_mesh_without_the_invalid_combinations(write):
    _, cases = parse(
        write("""
        checkpoint: {spec: {w: {shape: [8]}}}
        meshes:
          - {mesh_axes: [x], ici_parallelism: {x: 8}}
          - {mesh_axes: [x, y], ici_parallelism: {y: 4}, dcn_parallelism: {x: 2}}
        benchmarks:
          - {benchmark: "mine.py:mine", options: {rate: [1e-3, 2], axes: [[0, 1]]}}
        """)
    )
    valid = [(False, 0.001, (0, 1)), (True, 0.001, (0, 1)), (True, 2.0, (0, 1))]
    assert [(c.options.fast, c.options.rate, c.options.axes) for c in cases] == valid * 2
    assert cases[0].label == "rate=0.001, fast=false, mesh (x:8)"
    assert cases[-1].label == "rate=2.0, fast=true, mesh (x:2x1 y:4)"


@pytest.mark.parametrize("hint", ["numpy.dtype", "NamedOnlyForTypeCheckers"])
def test_an_option_of_a_type_that_yaml_lacks_gets_the_plain_value(write, hint):
    source = MINE.replace("import dataclasses", "import dataclasses, numpy")
    write(source.replace("rate:", f"dtype: {hint} = 0\n    rate:"), "own.py")
    _, cases = parse(write(benchmark("{benchmark: 'own.py:mine', options: {dtype: int8}}")))
    assert [case.options.dtype for case in cases] == ["int8"]


def test_paths_are_relative_to_the_file_that_has_them(write, tmp_path):
    write("name: base\nrepeats: 7\nfolder: out\ncheckpoint: {path: ../ckpt}\n", "in/base.yaml")
    suite, cases = parse(write("extends: in/base.yaml\nrepeats: 2\n" + SAVE_LOAD))
    assert (suite.name, cases[0].repeats) == ("suite", 2)
    assert (suite.folder, suite.checkpoint.path) == (f"{tmp_path}/in/out", f"{tmp_path}/ckpt")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows_read_the_same(write, encoding):
    text = "name: größe\n" + CHECKPOINT + SAVE_LOAD
    windows = write(text.replace("\n", "\r\n"), "windows.yaml", encoding)
    assert parse(windows) == parse(write(text))


def benchmark(entry):
    return f"{CHECKPOINT}benchmarks: [{entry}]"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (CHECKPOINT + SAVE_LOAD + "repeat: 2", "unknown key 'repeat'. Did you mean 'repeats'?"),
        (CHECKPOINT + SAVE_LOAD + "repeats: 0", "repeats must be a whole number from 1"),
        (CHECKPOINT + SAVE_LOAD + "repeats: yes", "repeats: expected a whole number, not True"),
        (CHECKPOINT + SAVE_LOAD + SAVE_LOAD, "the key 'benchmarks' is given twice"),
        (CHECKPOINT + SAVE_LOAD + "meshes: [{mesh_axis: [x]}]", "meshes[0]: unknown key 'mesh_a"),
        (CHECKPOINT + SAVE_LOAD + "cpu_devices: 4\nprocesses: 3", "3 processes cannot share"),
        (CHECKPOINT, "the key 'benchmarks' is missing"),
        (SAVE_LOAD + "checkpoint: {}", "either a `spec` of arrays or the `path`"),
        (SAVE_LOAD + "checkpoint: {spec: {w: {shapes: [1]}}}", "spec.w: unknown key 'shapes'"),
        (SAVE_LOAD + "checkpoint: {spec: {w: {shape: [1.5]}}}", "spec.w.shape[0]: expected a w"),
        (SAVE_LOAD + "checkpoint: {spec: {w: {shape: [], dtype: bfloat}}}", "mean 'bfloat16'?"),
        (SAVE_LOAD + "checkpoint: {spec: {a: {shape: []}, a/b: {shape: []}}}", "also hold 'a/b'"),
        (SAVE_LOAD + "checkpoint: {spec: {w: {shape: [], scale: no}}}", "a number, not False"),
        (SAVE_LOAD + "checkpoint: {spec: {w: {shape: [], sharding: [1]}}}", "sharding[0]: expec"),
        (CHECKPOINT + SAVE_LOAD + "name: 7", "name: expected text, not 7. Put it in quotes."),
        (CHECKPOINT + SAVE_LOAD + "meshes: [{mesh_axes: x}]", "mesh_axes: expected a list"),
        (benchmark("{benchmark: save_loads}"), "Did you mean 'save_load'?"),
        (benchmark("{benchmark: save_load, options: {colt: 1}}"), "options: unknown key 'colt'"),
        (benchmark("{benchmark: save_load, options: {contender: orbx}}"), "mean 'orbax'?"),
        (benchmark("{benchmark: save_load, options: {contender: []}}"), "an empty list"),
        (benchmark("{benchmark: save_load}, {benchmark: save_load}"), "'shardkeep' twice"),
        (benchmark("{benchmark: 'mine.py:mien'}"), "unknown @benchmark 'mien'"),
        (benchmark("{benchmark: 'other.py:mine'}"), "cannot import"),
        (benchmark("{benchmark: 'mine.py:mine', options: {fast: no}}"), "refuses every"),
        ("extends: suite.yaml", "extends itself"),
        ("a: [", "is not valid YAML"),
        ("name: 2026-13-45", "is not valid YAML"),
        ("a: !!python/name:os.system", "is not valid YAML"),
        ("", "must hold keys"),
    ],
)
def test_a_wrong_suite_is_refused_by_name(write, capsys, text, complaint):
    assert main([str(write(text)), "--dry-run"]) == 2
    assert complaint in capsys.readouterr().err


def test_the_command_line_chooses_cases_and_overrides_every_repeat(write, capsys):
    file = write(benchmark("{benchmark: reshard, repeats: 9, options: {contender: [jax, orbax]}}"))
    assert main([str(file), "--dry-run", "--only", "orb", "--repeats", "2"]) == 0
    assert capsys.readouterr().out == "reshard: orbax x 2\n"
    assert main([str(file), "--only", "nobody"]) == 2


@pytest.mark.slow
def test_the_projects_suites_are_valid_and_make_runs_them():
    files = sorted((ROOT / "benchmarks").glob("*.yaml"))
    assert files
    for file in files:
        assert parse(file)[1]
        assert file.stem in (ROOT / "Makefile").read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_no_break_space_that_spoils_a_suite_is_named(write, capsys, encoding):
    suite = write(CHECKPOINT + "repeats:\u00a02\n" + SAVE_LOAD, encoding=encoding)
    assert main([str(suite), "--dry-run"]) == 2
    assert "Line 2 has a no-break space (U+00A0)" in capsys.readouterr().err
