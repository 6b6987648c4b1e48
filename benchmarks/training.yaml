# What a training loop pays beside the time of its saves. `--details` shows the memory.
cpu_devices: 8
repeats: 1
checkpoint:
  spec:
    w: {shape: [16384, 16384], sharding: [devices], scale: 1}
benchmarks:
  - benchmark: training.py:idle_step
  - benchmark: training.py:memory
    options:
      limit_mib: [64, null]
  - benchmark: training.py:listing
