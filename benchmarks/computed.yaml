# Run it with PYTHONPATH=. It writes 1 GB, and reads that from the page cache. A mean of N steps should
# take at most 1.2 times their plain loads, and a merged or dequantised load at most twice a plain one.
extends: states/none.yaml
repeats: 5
benchmarks:
  - benchmark: computed.py:mean
  - benchmark: computed.py:merge_and_dequantise
