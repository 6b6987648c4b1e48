"""Benchmark suites, run by `python -m shardkeep.bench SUITE.yaml`. These names write your own."""

from shardkeep.bench._definition import Context, Options, Skip, benchmark
from shardkeep.bench._metrics import Metrics

__all__ = ["Context", "Metrics", "Options", "Skip", "benchmark"]
