"""`install()`, which waits for the import of `orbax.checkpoint`, and imports nothing heavy."""

import contextlib
import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_ORBAX = "orbax.checkpoint"
_PACKAGE = "shardkeep.orbax"


def install(strict: bool = False) -> None:
    """Has Shardkeep's engine write and read the arrays of the installed Orbax, in this process.

    Orbax's managers, options and handlers stay real. Call it before or after Orbax is imported: it
    imports neither Orbax nor JAX. If Orbax is not installed, every import of `orbax.checkpoint`
    gives `shardkeep.orbax`. A later call can turn `strict` on, and does nothing else.

    Args:
        strict: Raise `UnsupportedError` wherever the engine would leave a save, a restore or a
            whole release of Orbax to Orbax's own code. By default, the reason is logged once.

    Example:
        >>> import shardkeep.orbax
        >>> shardkeep.orbax.install()
        >>> import orbax.checkpoint as ocp
    """
    _finder.is_strict |= strict
    imported = sys.modules.get(_ORBAX)
    if imported is not None and imported.__name__ == _ORBAX:
        _go_under()
    elif _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def _go_under() -> None:
    importlib.import_module(f"{_PACKAGE}._under.hooks").attach(strict=_finder.is_strict)


class _Finder:
    """Sees the import of Orbax, and is the loader of what stands in for one that is absent."""

    is_strict = False

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.startswith(f"{_ORBAX}.") and sys.modules.get(_ORBAX) is sys.modules[_PACKAGE]:
            # The modules that are covered have aliases, so Python asks only for the others.
            uncovered = importlib.import_module(f"{_PACKAGE}._uncovered")
            message = uncovered.not_covered(name.removeprefix(f"{_ORBAX}."))
            raise ModuleNotFoundError(message, name=name)
        if name not in ("orbax", _ORBAX):
            return None
        spec = self._find_installed(name, path, target)
        # An uninstalled Orbax can leave an empty folder behind, which has no origin.
        if spec is None or (name == _ORBAX and spec.origin is None):
            loader: Any = self
            return ModuleSpec(name, loader, is_package=True)
        if name == _ORBAX:
            spec.loader = _HookingLoader(spec.loader)  # type: ignore[assignment]
        return spec

    def _find_installed(self, name: str, *where: Any) -> ModuleSpec | None:
        with contextlib.suppress(ModuleNotFoundError):
            for finder in sys.meta_path:
                if finder is not self and (spec := finder.find_spec(name, *where)):
                    return spec
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """Python's usual module will do."""

    def exec_module(self, module: ModuleType) -> None:
        """Leaves `orbax` empty, and puts our package in the place of `orbax.checkpoint`."""
        if module.__name__ == _ORBAX:
            package = sys.modules[_PACKAGE]
            v1 = package.v1
            alias = importlib.import_module(f"{_PACKAGE}._aliases").alias
            alias(package, _ORBAX)
            alias(v1, f"{_ORBAX}.experimental.v1")


class _HookingLoader:
    """Orbax's own loader, which is followed by the hooks."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _go_under()


_finder = _Finder()
