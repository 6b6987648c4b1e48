# Saves and loads on disk, beside other libraries, the disk itself and a bare copy. Shardkeep also
# loads their files.
extends: states/train.yaml
chart: [stall, save, cold load, reshard]
benchmarks:
  - benchmark: save_load
    name: save and load
    options:
      contender:
        - shardkeep
        - shardkeep-float
        - shardkeep-as-orbax
        - shardkeep-under-orbax
        - orbax
        - orbax-raw
        - safetensors
        - safetensors-pread
        - storage
        - copy
      cross_load: true
