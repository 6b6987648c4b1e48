# Run it with PYTHONPATH=. The load downloads HuggingFaceTB/SmolLM2-135M-Instruct (270 MB).
# The export needs room on the disk for three times its size. `--details` shows its memory.
extends: states/none.yaml
isolate: true
benchmarks:
  - benchmark: mappings.py:export
    repeats: 1
    options:
      source: [checkpoint, memory]
  - benchmark: mappings.py:load
    repeats: 7
