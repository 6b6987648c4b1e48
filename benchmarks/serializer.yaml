# shardkeep.serialization beside the module of JAX that it replaces.
extends: states/train.yaml
benchmarks:
  - benchmark: save_load
    options:
      contender: [shardkeep-serialization, jax]
      warm: false
      reshard: false
