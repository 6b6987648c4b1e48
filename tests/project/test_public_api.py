"""`public_api.txt` is a snapshot of the public names, so that none changes by accident.

After a change that is meant, run this file to take the snapshot again. If a documented name goes or
changes, CHANGELOG.md needs the upgrade step.
"""

import dataclasses
import importlib
import inspect
import re
import subprocess
import sys

import pytest

import shardkeep.orbax
from shardkeep.orbax._aliases import public_modules
from tests.support.paths import DATA

pytestmark = pytest.mark.processes


PINNED = DATA / "public_api.txt"
MODULES = ["", ".bench", ".inspect", ".multihost", ".serialization", ".sharding", ".tiers"]
MODULES += [one.__name__.removeprefix("shardkeep") for one in public_modules(shardkeep.orbax)]
# Only Shardkeep makes these, so they may gain fields.
RESULTS = {"Description", "LeafInfo", "SaveReport", "Context", "Metrics", "LeafView", "TreeInfo"}
RESULTS |= {"Explanation", "LeafPlan", "SJITCompiledFunction", "Step"}
COMMANDS = {
    "shardkeep": ["ls", "show", "verify", "diff", "convert", "cp", "rm", "clean", "run", "serve"],
    "shardkeep.bench": ["", "show", "image", "launch"],
}


def signature(function):
    """Without annotations, which do not bind callers."""
    found = inspect.signature(function)
    bare = [one.replace(annotation=one.empty) for one in found.parameters.values()]
    text = str(found.replace(parameters=bare, return_annotation=found.empty))
    # The module that a class is in differs between releases of JAX and of Python.
    text = re.sub(r"<class '[\w.]*\.(\w+)'>", r"\1", text)
    return re.sub(r" at 0x\w+", "", text)


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("shardkeep")


def is_public(cls):
    modules = (importlib.import_module(f"shardkeep{suffix}") for suffix in MODULES)
    return cls.__module__ == "builtins" or any(cls.__name__ in m.__all__ for m in modules)


def class_lines(name, cls):
    bases = [base.__name__ for base in cls.__mro__[1:-1] if is_public(base)]
    yield f"class {name}" + f"({', '.join(bases)})" * bool(bases)
    if dataclasses.is_dataclass(cls):
        yield from (f"{name}.{f.name}" for f in dataclasses.fields(cls) if f.name[0] != "_")
    members = {k: v for base in cls.__mro__[::-1] if is_ours(base) for k, v in vars(base).items()}
    is_result = cls.__name__ in RESULTS and not name.startswith("shardkeep.orbax")
    for key, member in members.items():
        # A protocol's `__init__` is Python's, and replaces itself when it is first called.
        is_constructor = key == "__init__" and is_ours(member) and not is_result
        if key.startswith("_") and not is_constructor and key not in ("__enter__", "__call__"):
            continue
        if inspect.isroutine(getattr(cls, key)):
            yield f"{name}.{key}{signature(getattr(cls, key))}"
        elif isinstance(member, property):
            yield f"{name}.{key}"


def python_lines():
    for suffix in MODULES:
        module = importlib.import_module(f"shardkeep{suffix}")
        # `open` is public, though `import *` leaves it out.
        for key in [*module.__all__, *([] if suffix else ["open"])]:
            name, thing = f"{module.__name__}.{key}", getattr(module, key)
            if inspect.isclass(thing):
                yield from class_lines(name, thing)
            elif inspect.iscoroutinefunction(thing):
                yield f"async {name}{signature(thing)}"
            else:
                yield name + (signature(thing) if callable(thing) else "")


def command_lines():
    for module, commands in COMMANDS.items():
        for command in commands:
            words = [module, *command.split()]
            asked = [sys.executable, "-m", *words, "--help"]
            text = subprocess.run(asked, capture_output=True, text=True, check=True).stdout
            flags = re.findall(r"^ {2,6}(?:-\w(?: \S+)?, )?(--[\w-]+)", text, re.MULTILINE)
            yield from (f"python -m {' '.join(words)} {flag}" for flag in flags)


def surface():
    return sorted({*python_lines(), *command_lines()})


def test_the_public_surface_is_the_pinned_one():
    assert surface() == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()))
