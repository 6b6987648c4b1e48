"""The `shardkeep` command. It is written in Rust, and imports neither NumPy nor JAX."""

import signal
import sys

from shardkeep import _engine


def main() -> int:
    # Python's own handler would not run before the command has ended.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _engine.command(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
