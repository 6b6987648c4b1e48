# A transformer of width 1024, in bfloat16 with Adam's two moments: 1.25 GiB in 123 leaves.
cpu_devices: 8
isolate: true
prime_memory: 2.4
checkpoint:
  spec:
    weights/embed: &weight {shape: [32768, 1024], sharding: [devices], dtype: bfloat16}
    weights/qkv: {<<: *weight, shape: [1024, 3072], count: 8}
    weights/out: {<<: *weight, shape: [1024, 1024], count: 8}
    weights/up: {<<: *weight, shape: [1024, 4096], count: 8}
    weights/down: {<<: *weight, shape: [4096, 1024], count: 8}
    weights/norm: {<<: *weight, shape: [1024], count: 8}
    mean/embed: &mean {<<: *weight, dtype: float32, scale: 0.001}
    mean/qkv: {<<: *mean, shape: [1024, 3072], count: 8}
    mean/out: {<<: *mean, shape: [1024, 1024], count: 8}
    mean/up: {<<: *mean, shape: [1024, 4096], count: 8}
    mean/down: {<<: *mean, shape: [4096, 1024], count: 8}
    mean/norm: {<<: *mean, shape: [1024], count: 8}
    variance/embed: &variance {<<: *mean, values: squared}
    variance/qkv: {<<: *variance, shape: [1024, 3072], count: 8}
    variance/out: {<<: *variance, shape: [1024, 1024], count: 8}
    variance/up: {<<: *variance, shape: [1024, 4096], count: 8}
    variance/down: {<<: *variance, shape: [4096, 1024], count: 8}
    variance/norm: {<<: *variance, shape: [1024], count: 8}
