"""The package's public modules, and the other names under which they can be imported."""

import importlib
import pkgutil
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from shardkeep.orbax._uncovered import PACKAGE, uncovered


def alias(package: ModuleType, name: str) -> None:
    """Lets `package` and its public submodules be imported under `name`, as the same objects."""
    for module in public_modules(package):
        sys.modules[name + module.__name__.removeprefix(package.__name__)] = module


def publish(names: Mapping[str, Any]) -> None:
    """Gives the package its names, and has each public module say what to use for one it lacks."""
    package = sys.modules[PACKAGE]
    vars(package).update({name: value for name, value in names.items() if name[0] != "_"})
    for module in public_modules(package):
        vars(module)["__getattr__"] = uncovered(module.__name__)


def public_modules(module: ModuleType) -> Iterator[ModuleType]:
    yield module
    for found in pkgutil.iter_modules(vars(module).get("__path__", [])):
        if not found.name.startswith("_"):
            yield from public_modules(importlib.import_module(f"{module.__name__}.{found.name}"))
