# The same with 512 MiB.
extends: local_steps.yaml
checkpoint:
  spec:
    w: {shape: [4096, 4096], sharding: [devices], scale: 1, count: 8}
