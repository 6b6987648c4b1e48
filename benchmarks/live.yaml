# Live weights: 512 MiB of bfloat16, of which 1% move by one step between versions.
# Run it with PYTHONPATH=. as it is for /dev/shm, and through slow_bucket.py for a bucket.
cpu_devices: 8
prime_memory: 2
folder: /dev/shm
checkpoint:
  spec:
    embed: &weight {shape: [32768, 1024], sharding: [devices], dtype: bfloat16}
    qkv: {<<: *weight, shape: [1024, 3072], count: 16}
    out: {<<: *weight, shape: [1024, 1024], count: 32}
    up: {<<: *weight, shape: [1024, 4096], count: 20}
    down: {<<: *weight, shape: [4096, 1024], count: 16}
    norm: {<<: *weight, shape: [1024], count: 32}
benchmarks:
  - benchmark: live.py:handover
    repeats: 1
  - benchmark: live.py:device_memory
    repeats: 1
