# 1,000 float32 arrays of 16 KiB, where the cost is per leaf and not per byte.
cpu_devices: 8
isolate: true
prime_memory: 2.4
checkpoint:
  spec:
    w: {shape: [64, 64], sharding: [devices], count: 1000, scale: 1}
benchmarks:
  - benchmark: save_load
    options:
      contender: [shardkeep, shardkeep-as-orbax, shardkeep-under-orbax, orbax, orbax-raw, safetensors, safetensors-pread]
      cold: false
      cross_load: true
