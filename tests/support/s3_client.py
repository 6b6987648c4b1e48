"""A minimal S3 client that owes nothing to the engine: one connection, and signature version 4."""

import functools
import hashlib
import hmac
import http.client
import time
from urllib.parse import quote, urlsplit


class S3Client:
    def __init__(self, endpoint, key, secret):
        self._host, self._key, self._secret = urlsplit(endpoint).netloc, key, secret
        self._connection = http.client.HTTPConnection(self._host, timeout=120)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._connection.close()

    def request(self, method, path, body=b"", query=None, into=None):
        """The body of the reply, or with `into` its length. A refusal is an `OSError`."""
        pairs = sorted((query or {}).items())
        path, query = quote(path), "&".join(f"{k}={quote(v, safe='')}" for k, v in pairs)
        headers = self._signed_headers(method, path, query, hashlib.sha256(body).hexdigest())
        self._connection.request(method, f"{path}?{query}".rstrip("?"), body, headers)
        reply = self._connection.getresponse()
        if reply.status >= 300:
            raise OSError(f"{method} {path}: {reply.status} {reply.read()[:300]}")
        return reply.read() if into is None else reply.readinto(into)

    def _signed_headers(self, method, path, query, digest):
        now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        headers = {"host": self._host, "x-amz-content-sha256": digest, "x-amz-date": now}
        names, scope = ";".join(headers), [now[:8], "us-east-1", "s3", "aws4_request"]
        lines = [method, path, query, *(f"{k}:{v}" for k, v in headers.items()), "", names, digest]
        request = hashlib.sha256("\n".join(lines).encode()).hexdigest()
        text = "\n".join(["AWS4-HMAC-SHA256", now, "/".join(scope), request])
        signature = functools.reduce(
            lambda key, part: hmac.digest(key, part.encode(), "sha256"),
            [*scope, text],
            f"AWS4{self._secret}".encode(),
        )
        headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={self._key}/{'/'.join(scope)},"
            f" SignedHeaders={names}, Signature={signature.hex()}"
        )
        return headers
