# 256 MiB of bfloat16 weights, of which scattered elements change between saves.
cpu_devices: 8
prime_memory: 0.8
checkpoint:
  spec:
    w: {shape: [4096, 4096], sharding: [devices], dtype: bfloat16, count: 8}
benchmarks:
  - benchmark: sparse
    name: 50 steps
    repeats: 1
    options:
      changed: [0.0001, 0.01]
  - benchmark: sparse
    name: all changed
    repeats: 7
    options:
      changed: 1
      steps: 1
