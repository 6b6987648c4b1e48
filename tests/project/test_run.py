"""`shardkeep run`, which puts the engine under Orbax in a program that nobody edits."""

import os
import signal
import subprocess
import sys
import textwrap
import venv

import pytest

from tests.project.test_command import COMMAND, ask
from tests.support import scripts

pytestmark = pytest.mark.processes

ENVIRONMENT = scripts.ENVIRONMENT


def run(*words, env=None, launcher=COMMAND, **options):
    command = [*launcher, "run", *map(str, words)]
    env = ENVIRONMENT | (env or {})
    return subprocess.run(command, env=env, capture_output=True, text=True, **options)


def output(*words, **options):
    done = run(*words, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def write(file, text=""):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(textwrap.dedent(text))


def also_on_path(folder):
    return {"PYTHONPATH": f"{folder}{os.pathsep}{ENVIRONMENT['PYTHONPATH']}"}


TRAINER = """
    import multiprocessing, os, subprocess, sys

    os.environ["JAX_ENABLE_X64"] = "1"

    def save(name):
        import jax.numpy as jnp
        import orbax.checkpoint as ocp

        assert ocp.PyTreeCheckpointer.__module__.startswith("orbax.")
        ocp.PyTreeCheckpointer().save(os.path.abspath(name), {"w": jnp.arange(4.0)})

    if __name__ == "__main__":
        if sys.argv[1] == "parent":
            subprocess.run(f"'{sys.executable}' -m trainer child", shell=True, check=True)
            worker = multiprocessing.get_context("spawn").Process(target=save, args=["worker"])
            worker.start()
            worker.join()
        else:
            save(sys.argv[1])
"""


def test_the_engine_saves_for_child_processes_and_spawned_workers(tmp_path):
    write(tmp_path / "trainer.py", TRAINER)
    done = run("--strict", "--verbose", sys.executable, "trainer.py", "parent", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    logged = [line for line in done.stderr.splitlines() if line.startswith("shardkeep: [process")]
    for name in ("child", "worker"):
        assert any(str(tmp_path / name) in line for line in logged), done.stderr
        assert ask("verify", tmp_path / name)["unchecked"] is None
        assert ask("show", tmp_path / name)["leaves"][0]["dtype"] == "float64"


def test_strict_raises_where_orbax_would_do_the_work(tmp_path):
    program = """if True:
        import sys, numpy, orbax.checkpoint as ocp
        ocp.PyTreeCheckpointer(use_ocdbt=False).save(sys.argv[1], {"w": numpy.ones(2)})
    """
    assert run(sys.executable, "-c", program, tmp_path / "lenient").returncode == 0
    strict = run("--strict", sys.executable, "-c", program, tmp_path / "strict")
    assert strict.returncode == 1
    assert "use_ocdbt" in strict.stderr.splitlines()[-1]
    assert not (tmp_path / "strict").exists()


def test_nothing_heavy_is_imported():
    loaded = set(output(sys.executable, "-c", "import sys; print(*sys.modules)").split())
    assert "shardkeep.orbax" in loaded
    assert not loaded & {"jax", "numpy", "orbax.checkpoint", "rich", "shardkeep._engine"}


def test_arguments_input_and_the_exit_code_are_the_programs():
    words = ["--strict", "-v", "--help", "--", "--json", "", "a b;$HOME", "caf\udce9"]
    program = "import sys; print(ascii(sys.argv[1:]), input()); sys.exit(42)"
    done = run(sys.executable, "-c", program, *words, input="typed")
    assert (done.returncode, done.stdout) == (42, f"{words!a} typed\n")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGKILL])
def test_signals_reach_the_program(number):
    program = """if True:
        import signal, sys, time
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: sys.exit(100 + number))
        print("ready", flush=True)
        while True:
            time.sleep(0.01)
    """
    command = [*COMMAND, "run", sys.executable, "-c", program]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(number)
        is_handled = number in (signal.SIGINT, signal.SIGTERM)
        assert process.wait() == (100 + number if is_handled else -number)


@pytest.mark.parametrize("name", ["PIPE", "XFSZ"])
def test_the_program_does_not_inherit_the_signals_that_python_ignores(name):
    done = run("sh", "-c", f"ulimit -c 0; kill -{name} $$")
    assert done.returncode == -getattr(signal, f"SIG{name}")


def test_a_program_that_cannot_start_has_a_shells_exit_code(tmp_path):
    write(tmp_path / "text")
    absent = run("no-such-\x1b[2Jprogram")
    assert absent.returncode == 127
    assert absent.stderr.startswith(r'shardkeep: cannot run "no-such-\u{1b}[2Jprogram": No such')
    assert run(tmp_path / "text").returncode == 126


@pytest.mark.parametrize(
    "words", [[], ["--strikt", "true"], ["--json", "true"], ["--storage-option", "a=b", "true"]]
)
def test_wrong_usage_runs_nothing(words):
    assert run(*words).returncode == 2


def test_the_users_own_sitecustomize_runs_once_even_under_two_commands(tmp_path):
    write(
        tmp_path / "sitecustomize.py", "import os; OWNER = 'user'; print(os.getpid(), flush=True)"
    )
    program = (
        "import sitecustomize, sys; print(sitecustomize.OWNER, 'shardkeep.orbax' in sys.modules)"
    )
    lines = output(*COMMAND, "run", sys.executable, "-c", program, env=also_on_path(tmp_path))
    *starts, last = lines.splitlines()
    # One process, which was each of the two commands and then the program.
    assert starts == starts[:1] * 3
    assert last == "user True"


def test_a_broken_sitecustomize_is_reported_and_the_engine_is_still_installed(tmp_path):
    write(tmp_path / "sitecustomize.py", "import absent_module")
    program = "import sys; print('shardkeep.orbax' in sys.modules)"
    done = run(sys.executable, "-c", program, env=also_on_path(tmp_path))
    assert done.stdout == "True\n"
    # The command's own Python reports it too.
    assert done.stderr.count("No module named 'absent_module'") == 2


def test_a_python_without_shardkeep_is_told_only_if_it_imports_orbax(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    write(tmp_path / "orbax/checkpoint.py")
    # Of the search path, only the entry that the command has added is left.
    bare = ["sh", "-c", 'PYTHONPATH="${PYTHONPATH%%:*}" exec bare/bin/python -c "$0"']
    assert output("--strict", *bare, "print('fine')", cwd=tmp_path) == "fine\n"

    lenient = run(*bare, "import orbax.checkpoint; print('fine')", cwd=tmp_path)
    assert (lenient.returncode, lenient.stdout) == (0, "fine\n")
    assert lenient.stderr.count("Install Shardkeep for that Python") == 1

    guarded = "try: import orbax.checkpoint\nexcept ImportError: pass"
    strict = run("--strict", *bare, guarded, cwd=tmp_path)
    assert strict.returncode == 1
    assert "RuntimeError: `shardkeep run` cannot put its engine under Orbax" in strict.stderr


def test_an_empty_search_path_does_not_come_to_mean_the_working_directory():
    clearing = "import os, shardkeep.__main__ as it; os.environ['PYTHONPATH'] = ''; it.main()"
    found = output("printenv", "PYTHONPATH", launcher=[sys.executable, "-c", clearing])
    assert found.endswith("_startup\n")
    assert os.pathsep not in found
