# Run it with PYTHONPATH=. It writes three files of 512 MiB, and reads them from the page cache.
extends: states/none.yaml
benchmarks:
  - benchmark: pytorch.py:load
    repeats: 7
