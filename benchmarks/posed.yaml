# Run it with SHARDKEEP_POSE_AS=gpu, so that CPU devices take the code path of GPUs.
extends: states/train.yaml
benchmarks:
  - benchmark: save_load
