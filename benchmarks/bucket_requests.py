"""The requests that a bucket gets when 4,096 processes save and load 1 GiB of replicated data.

Run it with `PYTHONPATH=.`. The engine plays each process's part in the save, one after another.
"""

import numpy as np

from tests.support import buckets
from tests.support.large_job import save_replicated
from tests.support.proxy import Proxy

PROCESSES = 4096


def main():
    value = np.arange(1 << 28, dtype=np.uint32)
    with buckets.keep_off_the_clouds(), buckets.s3_server() as endpoint, Proxy(endpoint) as proxy:
        prefix = buckets.S3Prefix.fresh(endpoint).behind(proxy)
        save_replicated(prefix, "ckpt", value, PROCESSES)
        print(f"pieces of 8 MiB in the data      {value.nbytes >> 23}")
        print(f"requests to save, all processes  {len(proxy.log)}")
        proxy.log.clear()
        assert np.array_equal(prefix.load("ckpt"), value)
        print(f"requests to load, each process   {len(proxy.log)}")


if __name__ == "__main__":
    main()
