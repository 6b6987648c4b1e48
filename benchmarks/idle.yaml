# A step that saves nothing, in four processes.
extends: states/none.yaml
processes: 4
cpu_devices: 4
repeats: 1
benchmarks:
  - benchmark: training.py:idle_step
