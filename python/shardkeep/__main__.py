"""The `shardkeep` command. It is written in Rust, and imports neither NumPy nor JAX."""

import os
import signal
import sys

from shardkeep import _engine


def main() -> int:
    # Python's own handler would not run before the command has ended.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Python ignores this signal, and so would a program that `run` starts. A handler does the same
    # here, and is not inherited.
    signal.signal(signal.SIGXFSZ, lambda *_: None)
    return _engine.command(sys.argv[1:], os.path.join(os.path.dirname(__file__), "_startup"))


if __name__ == "__main__":
    sys.exit(main())
