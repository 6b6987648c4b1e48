"""Orbax on Shardkeep's engine: `install()` under the real one, or `import shardkeep.orbax as ocp`.

Both write Orbax's own format, with checksums. This module reads all that `shardkeep.load` does.
"""

import importlib as _importlib
import sys as _sys
import typing as _typing

from shardkeep.orbax._install import install as install

# The release of Orbax whose names and behaviour this module follows, for programs that check it.
__version__ = "0.12.13"


def _import_on_first_use(name: str) -> _typing.Any:
    """The package's `__getattr__`, until `_public` has been imported and has replaced it."""
    if name == "__all__" or not name.startswith("_"):
        _importlib.import_module(f"{__name__}._public")
    if globals()["__getattr__"] is _import_on_first_use:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_sys.modules[__name__], name)


def __dir__() -> list[str]:
    _importlib.import_module(f"{__name__}._public")
    return sorted(globals())


# JAX reads its environment variables when it is imported, and a script may set them after it has
# called `install()`. So nothing here imports JAX before the program asks for one of Orbax's names.
if _typing.TYPE_CHECKING:
    from shardkeep.orbax._public import *  # noqa: F403
else:
    __getattr__ = _import_on_first_use
