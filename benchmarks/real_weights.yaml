# Real bfloat16 weights, saved from one mesh and loaded onto another, with every bit checked.
# It downloads HuggingFaceTB/SmolLM2-135M-Instruct (270 MB).
extends: states/none.yaml
repeats: 1
benchmarks:
  - benchmark: real_weights.py:real_weights
    options:
      compression: [auto, float, none]
