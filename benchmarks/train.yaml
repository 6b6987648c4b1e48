# Saves and loads on disk, beside other libraries and the disk itself. Shardkeep also loads
# their files.
extends: states/train.yaml
chart: [stall, save, cold load, reshard]
benchmarks:
  - benchmark: save_load
    name: save and load
    options:
      contender: [shardkeep, shardkeep-float, shardkeep-as-orbax, orbax, orbax-raw, safetensors, storage]
      cross_load: true
