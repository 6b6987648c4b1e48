"""`python -m shardkeep.bench`."""

import importlib.util
import io
import sys

if __name__ == "__main__":
    if not all(map(importlib.util.find_spec, ["jax", "pydantic", "yaml"])):
        sys.exit(
            "error: benchmarks need JAX, pydantic and PyYAML. Install Shardkeep with its extra"
            " `bench`."
        )
    from shardkeep.bench._command import main

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(main(sys.argv[1:]))
