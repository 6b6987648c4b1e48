# What saving costs a training loop: in the background, and when little has changed.
extends: states/train.yaml
benchmarks:
  - benchmark: background
    options:
      contender: [shardkeep, orbax]
  - benchmark: incremental
    options: {changed: 0.01}
