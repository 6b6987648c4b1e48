"""Runs the programs on a page of the manual, and checks the output that the page shows.

A page's code blocks run in order, in one namespace:

- A `python` block is executed.
- A `text` block must appear in what the blocks before it have printed.
- In a `console` block, each `$ shardkeep ...` line is run, and must print the lines below it.

In output, `...` stands for any text, and all white space is alike. Other kinds of block are only
shown. The line `<!-- new program -->` starts a new namespace, in the same folder.
"""

import contextlib
import io
import re
import shlex
import subprocess
import sys
import types
from typing import NamedTuple

from tests.support.paths import ROOT

_FENCE = re.compile(r"^```(\w*)[^\n]*\n(.*?)^```$", re.DOTALL | re.MULTILINE)
_COMMAND = re.compile(r"^\$ shardkeep ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)


class Block(NamedTuple):
    language: str
    text: str
    # The line of the page on which the block's fence is.
    line: int


class Program(NamedTuple):
    page: str
    blocks: list[Block]

    def mentions(self, text):
        return any(text in block.text for block in self.blocks if block.language == "python")

    def replacing(self, old, new):
        blocks = [block._replace(text=block.text.replace(old, str(new))) for block in self.blocks]
        return self._replace(blocks=blocks)


def programs(page):
    """The programs of a page, which is given by its path from the repository's root."""
    found, lines_before = [], 0
    for part in (ROOT / page).read_text().split("<!-- new program -->"):
        blocks = [
            Block(fence[1], fence[2], lines_before + part.count("\n", 0, fence.start()) + 1)
            for fence in _FENCE.finditer(part)
        ]
        found.append(Program(page, blocks))
        lines_before += part.count("\n")
    return found


def shows(output, shown):
    pieces = " ".join(shown.split()).split("...")
    pattern = ".*?".join(re.escape(piece.strip()) for piece in pieces)
    return re.search(pattern, " ".join(output.split())) is not None


def run(program, check_output=True):
    """Runs `program` in this process, in the current folder."""
    # Dataclasses look their module up by name.
    module = sys.modules["the_manual"] = types.ModuleType("the_manual")
    printed = io.StringIO()
    for block in program.blocks:
        where = f"{program.page}:{block.line}"
        if block.language == "python":
            # The blank lines make a traceback point at the page's own lines.
            code = compile("\n" * block.line + block.text, ROOT / program.page, "exec")
            with contextlib.redirect_stdout(printed):
                exec(code, vars(module))
        elif block.language == "text" and check_output:
            output = printed.getvalue()
            assert shows(output, block.text), f"{where} does not match the output:\n{output}"
        elif block.language == "console" and check_output:
            _run_commands(block.text, where)


def _run_commands(session, where):
    for arguments, shown in _COMMAND.findall(session):
        words = shlex.split(arguments.replace("\\\n", " "), comments=True)
        done = subprocess.run(
            [sys.executable, "-m", "shardkeep", *words], capture_output=True, text=True
        )
        output = done.stdout + done.stderr
        # `diff` and `verify` exit with 1 when they have found something.
        assert done.returncode in (0, 1), f"{where}: shardkeep {arguments} fails:\n{output}"
        assert shows(output, shown), f"{where}: shardkeep {arguments} prints:\n{output}"
