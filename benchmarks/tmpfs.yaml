# Memory stands in for storage so fast that only the library's own work counts.
extends: states/train.yaml
folder: /dev/shm
benchmarks:
  - benchmark: save_load
    options:
      contender: [shardkeep, shardkeep-as-orbax, shardkeep-under-orbax, orbax-raw, safetensors, safetensors-pread, copy]
      cold: false
      reshard: false
