# Through the tier service, with memory as the fast tier and the disk as the durable one.
extends: states/train.yaml
benchmarks:
  - benchmark: tiers
    options: {fast: /dev/shm}
