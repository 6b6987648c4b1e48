"""Calls `shardkeep.orbax.install()` as Python starts. `shardkeep run` puts this on `PYTHONPATH`.

Every Python under the command runs this file, also an old one or one without Shardkeep. So it keeps
to the syntax of Python 3.6, and reports a failure only to a program that goes on to import Orbax.
"""

import os
import sys

_IS_STRICT = os.environ.get("SHARDKEEP_RUN_STRICT") == "1"
_IS_VERBOSE = os.environ.get("SHARDKEEP_RUN_VERBOSE") == "1"


class _FailureReport:
    """A finder that finds nothing. When Orbax is imported, it says why the engine is not there."""

    def __init__(self, error: Exception) -> None:
        self._message = (
            f"`shardkeep run` cannot put its engine under Orbax in {sys.executable}"
            f" ({type(error).__name__}: {error}). Install Shardkeep for that Python."
        )
        self._has_warned = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name != "orbax.checkpoint":
            return
        if _IS_STRICT:
            # Libraries take an ImportError to mean that Orbax is absent, and go on without it.
            raise RuntimeError(self._message)
        if not self._has_warned:
            self._has_warned = True
            print(f"shardkeep: warning: {self._message} Orbax runs unchanged.", file=sys.stderr)


def _import_hidden_sitecustomize() -> None:
    """Imports the `sitecustomize` that Python would have found without this one, if any."""
    folder = os.path.dirname(os.path.abspath(__file__))
    this_module = sys.modules.pop(__name__)
    position = sys.path.index(folder)
    del sys.path[position]
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this_module)
        # Some launchers make their workers' PYTHONPATH from `sys.path`.
        sys.path.insert(position, folder)


def _log_to_standard_error() -> None:
    import logging

    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("shardkeep: [process %(process)d] %(message)s"))
    logger = logging.getLogger("shardkeep")
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    # The program's own handlers would print each line again.
    logger.propagate = False


def _install() -> None:
    try:
        import shardkeep.orbax

        if _IS_VERBOSE:
            _log_to_standard_error()
        shardkeep.orbax.install(strict=_IS_STRICT)
    except Exception as error:
        # Python would print an error that is raised here, and go on.
        sys.meta_path.insert(0, _FailureReport(error))


# The other one goes first, since it may be what puts Shardkeep on the path.
try:
    _import_hidden_sitecustomize()
finally:
    _install()
