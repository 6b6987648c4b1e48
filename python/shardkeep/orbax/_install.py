"""Makes `import orbax.checkpoint` give this package."""

import importlib
import importlib.machinery
import importlib.util
import pkgutil
import sys
from collections.abc import Iterator
from types import ModuleType

from shardkeep.orbax._uncovered import PACKAGE, not_covered, uncovered

_ORBAX = "orbax.checkpoint"


def install() -> None:
    """Makes every import of `orbax.checkpoint` in this process give `shardkeep.orbax`.

    Call it before importing a library that uses Orbax, which then runs unchanged. Orbax need not
    be installed, and other `orbax.*` packages still import. A second call does nothing.

    Raises:
        RuntimeError: Orbax has been imported already, so some code may hold its classes.

    Example:
        >>> import shardkeep.orbax
        >>> shardkeep.orbax.install()
        >>> import orbax.checkpoint as ocp
        >>> ocp is shardkeep.orbax
        True
    """
    package = sys.modules[PACKAGE]
    if sys.modules.get(_ORBAX) is package:
        return
    if sys.modules.get(_ORBAX) is not None:
        raise RuntimeError(
            f"{_ORBAX} has been imported already. Call {PACKAGE}.install() at the start of the "
            "program, before importing Orbax or a library that uses it, such as Flax or Grain."
        )
    alias(package, _ORBAX)
    alias(package.v1, f"{_ORBAX}.experimental.v1")
    vars(_namespace())["checkpoint"] = package
    sys.meta_path.insert(0, _UncoveredModules())


def alias(package: ModuleType, name: str) -> None:
    """Lets `package` and its public submodules be imported under `name`, as the same objects."""
    for module in public_modules(package):
        sys.modules[name + module.__name__.removeprefix(package.__name__)] = module


def explain_uncovered_names() -> None:
    """Has each public module say what to use in place of a name that it lacks."""
    for module in public_modules(sys.modules[PACKAGE]):
        vars(module)["__getattr__"] = uncovered(module.__name__)


def public_modules(module: ModuleType) -> Iterator[ModuleType]:
    yield module
    for found in pkgutil.iter_modules(vars(module).get("__path__", [])):
        if not found.name.startswith("_"):
            yield from public_modules(importlib.import_module(f"{module.__name__}.{found.name}"))


def _namespace() -> ModuleType:
    """The package `orbax`, which other distributions share, or an empty one if there is none."""
    try:
        return importlib.import_module("orbax")
    except ModuleNotFoundError:
        spec = importlib.machinery.ModuleSpec("orbax", None, is_package=True)
        sys.modules["orbax"] = importlib.util.module_from_spec(spec)
        return sys.modules["orbax"]


class _UncoveredModules:
    """Python asks this finder only for modules that have no alias, which are not covered."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name.startswith(f"{_ORBAX}."):
            raise ModuleNotFoundError(not_covered(name.removeprefix(f"{_ORBAX}.")), name=name)
