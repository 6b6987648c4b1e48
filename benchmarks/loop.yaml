# What saving costs a training loop: when little has changed, and in the background.
extends: states/train.yaml
isolate: false
benchmarks:
  - benchmark: incremental
    options: {changed: 0.01}
  - benchmark: background
    options:
      contender: [shardkeep, shardkeep-as-orbax, orbax-raw]
