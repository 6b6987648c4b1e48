# Four hosts with a fully sharded state of 128 MiB. Run it through slow_bucket.py.
processes: 4
cpu_devices: 4
checkpoint:
  spec:
    w: {shape: [1024, 4096], sharding: [devices], scale: 1, count: 8}
benchmarks:
  - benchmark: local_steps.py:local_steps
