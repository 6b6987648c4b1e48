# For benchmarks that bring their own trees.
cpu_devices: 8
checkpoint:
  spec:
    unused: {shape: [1]}
