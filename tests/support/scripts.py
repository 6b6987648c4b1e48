"""Runs Python code in processes of its own."""

import gc
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

from tests.support.paths import ROOT

# The tests, the benchmark that uses this module if one does, and the wheel under test.
_SEARCH_PATH = os.pathsep.join(filter(None, [str(ROOT), sys.path[0], os.environ.get("PYTHONPATH")]))
ENVIRONMENT = os.environ | {
    "PYTHONPATH": _SEARCH_PATH,
    "PYTHONUNBUFFERED": "1",
    # Under a test's limit on file sizes, Python would cache bytecode that is cut short.
    "PYTHONDONTWRITEBYTECODE": "1",
}
PRELUDE = "import os, signal, sys, time\nimport numpy as np\nimport shardkeep as sk\n"


def examples(page):
    """The Python blocks of a page of the manual, as one program."""
    text = (ROOT / page).read_text()
    return "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))


def start(code, *arguments, **options):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, **{"env": ENVIRONMENT} | pipes | options)


def run(code, *arguments, **options):
    """Standard output and standard error of a script that must succeed."""
    with start(code, *arguments, **options) as process:
        try:
            out, err = process.communicate(timeout=200)
        finally:
            process.kill()
    assert process.returncode == 0, err
    return out, err


def clean(path, env=()):
    """Runs `shardkeep clean`, with these variables for a bucket."""
    command = [sys.executable, "-m", "shardkeep", "clean", str(path)]
    done = subprocess.run(command, env=ENVIRONMENT | dict(env), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def growth(action):
    """In a script on Linux: MiB by which resident memory peaks above its start during `action`.

    Libraries' code is left out. How much of it a page fault maps depends on the page cache.
    """

    def mib(field):
        return int(re.search(field + r":\s+(\d+)", Path("/proc/self/status").read_text())[1]) >> 10

    gc.collect()  # JAX may still hold a NumPy array that it has copied.
    Path("/proc/self/clear_refs").write_text("5")
    before = mib("VmRSS")
    code_before = mib("RssFile")
    _result = action()
    return mib("VmHWM") - before - max(0, mib("RssFile") - code_before)
