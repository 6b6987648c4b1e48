"""Runs a suite against an S3 server on loopback, through a proxy that makes it as slow as a cloud.

Run it with `PYTHONPATH=.`, which finds the tests' servers. All other arguments go to
`python -m shardkeep.bench`.
"""

import argparse
import os
import subprocess
import sys
import urllib.request

from shardkeep import bench
from tests.support import buckets
from tests.support.loopback import Reply
from tests.support.proxy import Proxy
from tests.support.s3_client import S3Client

_COUNT = "/request-count"


class CountingProxy(Proxy):
    def answer(self, request):
        if request.path != _COUNT:
            return super().answer(request)
        count = len(self.log)
        self.log.clear()
        return Reply(body=str(count).encode())


def require(path):
    """In a benchmark: skips the case unless this script has started it."""
    is_ours = os.environ.get("AWS_ACCESS_KEY_ID") == buckets.KEY
    if not (is_ours and path.startswith("s3://")):
        raise bench.Skip("run this suite through benchmarks/slow_bucket.py")


def take_request_count():
    """In a benchmark: how many requests the bucket has had since the last call."""
    with urllib.request.urlopen(os.environ["AWS_ENDPOINT_URL"] + _COUNT) as reply:
        return int(reply.read())


def plain_client():
    """In a benchmark: a connection for bare PUTs and GETs."""
    return S3Client(os.environ["AWS_ENDPOINT_URL"], buckets.KEY, buckets.SECRET)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--delay", type=float, default=0.03, help="seconds added to each request")
    parser.add_argument("--rate", type=float, default=10, help="MB/s of each connection")
    options, arguments = parser.parse_known_args()
    print(f"{options.delay} s a request, {options.rate} MB/s a connection", flush=True)
    with (
        buckets.keep_off_the_clouds(),
        buckets.s3_server() as endpoint,
        CountingProxy(endpoint, options.delay, options.rate * 1e6) as proxy,
    ):
        bucket = buckets.S3Prefix.fresh(proxy.endpoint)
        command = [sys.executable, "-m", "shardkeep.bench", *arguments, "--folder", bucket.url]
        sys.exit(subprocess.call(command, env=os.environ | bucket.env))


if __name__ == "__main__":
    main()
