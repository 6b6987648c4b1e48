# Four processes with two devices each.
extends: states/train.yaml
processes: 4
benchmarks:
  - benchmark: save_load
    options:
      contender: [shardkeep, shardkeep-as-orbax, shardkeep-under-orbax, orbax-raw]
      warm: false
