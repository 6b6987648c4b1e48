"""Fast, atomic, checksummed checkpoints of sharded JAX arrays."""

import importlib as _importlib
import sys as _sys
import typing as _typing

# Imported on first use, since some of them need JAX.
_MODULES = ("bench", "inspect", "multihost", "orbax", "serialization", "sharding", "tiers")


def _import_public() -> dict[str, _typing.Any]:
    public = _importlib.import_module(f"{__name__}._public")
    globals().update({name: getattr(public, name) for name in [*public.__all__, "__all__", "open"]})
    return globals()


def __getattr__(name: str) -> _typing.Any:
    if name in _MODULES:
        return _importlib.import_module(f"{__name__}.{name}")
    if name == "__version__":
        return _importlib.import_module(f"{__name__}._engine").VERSION
    if (name == "__all__" or not name.startswith("_")) and name in _import_public():
        return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*_import_public(), *_MODULES, "__version__"})


# The command starts in this package too, and must not wait for NumPy. So a program that has not
# imported NumPy gets the names on first use, and any other now, and not within its first save.
if _typing.TYPE_CHECKING:
    from shardkeep._public import *  # noqa: F403
    from shardkeep._public import open as open

    __version__: str
elif "numpy" in _sys.modules:
    _import_public()
