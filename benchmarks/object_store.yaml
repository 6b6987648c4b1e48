# One array of 512 MiB, beside bare requests and TensorStore. Run it through slow_bucket.py.
cpu_devices: 8
checkpoint:
  spec:
    w: {shape: [32768, 4096], sharding: [devices], scale: 1}
benchmarks:
  - benchmark: object_store.py:throughput
