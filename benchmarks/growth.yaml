# Whether time and memory grow linearly: everything at its full size and at a tenth of it.
# The workloads need 12 GiB of memory and 8 GiB of disk. `--details` shows their CPU time and memory.
# `--only jobs` runs just the jobs, which have many rules, names or steps, and need little.
# A job fails if ten times its size takes over 15 times the CPU.
extends: states/none.yaml
isolate: true
repeats: 1
benchmarks:
  - benchmark: growth.py:workload
    name: workloads
    options:
      workload: [bytes, leaves, one-array]
      scale: [1, 10]
  - benchmark: growth.py:job
    name: jobs
