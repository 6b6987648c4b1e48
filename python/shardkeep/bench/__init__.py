"""What you need to write a benchmark, for `python -m shardkeep.bench SUITE.yaml` to run."""

from shardkeep.bench._definition import Context, Options, Skip, benchmark
from shardkeep.bench._metrics import Metrics

__all__ = ["Context", "Metrics", "Options", "Skip", "benchmark"]
