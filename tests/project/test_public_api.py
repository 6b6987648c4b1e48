"""Everything that programs may rely on is listed in `public_api.txt`, whose lines never go.

After adding to the API, run this file to list the additions too. A line may then differ only by
gaining an optional argument, or by a default of None that picks the value from other arguments.
A line that ends in `**options` stays when a new one spells out all the keywords that it took.
So does the line of a class that has gained a public base.
"""

import dataclasses
import importlib
import inspect
import re
import subprocess
import sys

import shardkeep.orbax
from shardkeep.orbax._install import public_modules
from tests.support.paths import DATA

PINNED = DATA / "public_api.txt"
MODULES = ["", ".bench", ".inspect", ".multihost", ".serialization", ".sharding", ".tiers"]
MODULES += [one.__name__.removeprefix("shardkeep") for one in public_modules(shardkeep.orbax)]
# Only Shardkeep makes these, so they may gain fields.
RESULTS = {"Description", "LeafInfo", "SaveReport", "Context", "Metrics", "LeafView", "TreeInfo"}
RESULTS |= {"Explanation", "LeafPlan", "SJITCompiledFunction", "Step"}
_SHARED = "memory_limit timeout storage_options progress"
# The keywords that each `**options` of a pinned line took.
TOOK = {
    "**save_options": f"overwrite metadata compression base {_SHARED}".split(),
    "**load_options": (
        f"select rename dtype sharding mesh missing extra resize casting broadcast {_SHARED}"
    ).split(),
}
# A released argument that has another name now, and is still taken as a keyword under its old one.
RENAMED = {"shardkeep.Checkpointer.restore_or(self, state": "like=ABSENT"}
COMMANDS = {
    "shardkeep": ["ls", "show", "verify", "diff", "convert", "rm", "clean", "serve"],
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


def spells_out(old, new):
    """Whether `new` is the signature `old`, with every keyword that its `**options` took."""
    start, _, options = old.removesuffix(")").rpartition(", ")
    keywords = set(TOOK.get(options, ()))
    if start in RENAMED:
        before, _, old_name = start.rpartition(", ")
        start, keywords = f"{before}, {RENAMED[start]}", keywords | {old_name}
    if options not in TOOK or not new.startswith(f"{start}, "):
        return False
    return keywords <= set(re.findall(r"(\w+)=", new.removeprefix(start)))


def with_kept_lines(lines, pinned):
    """`lines`, and the pinned lines whose promise they keep in other words."""

    def is_kept(old):
        gained_base = old.startswith("class ") and any(new.startswith(f"{old}(") for new in lines)
        return gained_base or any(spells_out(old, new) for new in lines)

    return sorted({*lines, *filter(is_kept, pinned)})


def test_the_public_surface_is_the_pinned_one():
    pinned = PINNED.read_text().splitlines()
    assert with_kept_lines(surface(), pinned) == pinned


def test_options_may_be_spelt_out_only_if_all_are():
    old = "f(self, a, **load_options)"
    keywords = [f"{name}=None" for name in TOOK["**load_options"]]
    assert spells_out(old, f"f(self, a, *, {', '.join(keywords)})")
    assert not spells_out(old, f"f(self, a, *, {', '.join(keywords[1:])})")
    assert not spells_out(old, f"f(self, b, *, {', '.join(keywords)})")


if __name__ == "__main__":
    lines = with_kept_lines(surface(), PINNED.read_text().splitlines())
    PINNED.write_text("".join(f"{line}\n" for line in lines))
