"""The part of Google Cloud Storage's XML API that Shardkeep uses, in memory.

It keeps the rules that matter here: generations and their preconditions, the least size of a part,
completion that takes no precondition, and listings in pages, which it keeps short.
"""

import dataclasses
import email.utils
import hashlib
import itertools
import re
import threading
import time
import uuid
from urllib.parse import unquote
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from tests.support.loopback import Reply, Server, refusal

_PAGE = 3
_SMALLEST_PART = 5 << 20


@dataclasses.dataclass
class _Object:
    data: bytes
    generation: int
    etag: str
    modified: float

    @property
    def headers(self):
        return {
            "etag": self.etag,
            "x-goog-generation": self.generation,
            "last-modified": email.utils.formatdate(self.modified, usegmt=True),
        }


def _etag(data):
    return f'"{hashlib.md5(data).hexdigest()}"'


def _xml(root, inner):
    return Reply(body=f"<?xml version='1.0'?><{root}>{inner}</{root}>".encode())


class GcsMock(Server):
    def __init__(self, bucket, token):
        super().__init__()
        self._bucket, self._token = bucket, token
        self._lock, self._generations = threading.Lock(), itertools.count(10**15)
        self.objects, self.uploads = {}, {}

    def answer(self, request):
        _, bucket, key = (*request.path.split("/", 2), "")[:3]
        if request.headers.get("authorization") != f"Bearer {self._token}":
            return refusal(401, "AuthenticationRequired")
        if bucket != self._bucket:
            return refusal(404, "NoSuchBucket")
        with self._lock:
            if not key:
                return self._list(request.query)
            if request.query.keys() & {"uploads", "uploadId"}:
                return self._multipart(key, request)
            found, wanted = self.objects.get(key), request.headers.get("x-goog-if-generation-match")
            if wanted is not None and int(wanted) != (found.generation if found else 0):
                return refusal(412, "PreconditionFailed")
            if request.method == "PUT":
                return self._put(key, request)
            if found is None:
                return refusal(404, "NoSuchKey")
            if request.method == "DELETE":
                del self.objects[key]
                return Reply(204)
            return self._get(found, request.headers.get("range"))

    def store(self, key, data):
        self.objects[key] = _Object(bytes(data), next(self._generations), _etag(data), time.time())
        return self.objects[key].headers

    def _put(self, key, request):
        if "x-goog-copy-source" not in request.headers:
            return Reply(headers=self.store(key, request.body))
        source = self.objects.get(unquote(request.headers["x-goog-copy-source"]).partition("/")[2])
        if source is None:
            return refusal(404, "NoSuchKey")
        return _xml("CopyObjectResult", f"<ETag>{self.store(key, source.data)['etag']}</ETag>")

    def _get(self, found, span):
        if span is None:
            return Reply(200, found.data, found.headers)
        first, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", span).groups())
        if first >= len(found.data):
            return refusal(416, "InvalidRange")
        data = found.data[first : last + 1]
        span = f"bytes {first}-{first + len(data) - 1}/{len(found.data)}"
        return Reply(206, data, found.headers | {"content-range": span})

    def _multipart(self, key, request):
        if "x-goog-if-generation-match" in request.headers:
            return refusal(400, "NotImplemented")
        if "uploads" in request.query:
            self.uploads[key, (name := uuid.uuid4().hex)] = {}
            return _xml("InitiateMultipartUploadResult", f"<UploadId>{name}</UploadId>")
        upload = key, request.query["uploadId"]
        if (parts := self.uploads.get(upload)) is None:
            return refusal(404, "NoSuchUpload")
        if request.method == "PUT":
            parts[int(request.query["partNumber"])] = _etag(request.body), request.body
            return Reply(headers={"etag": parts[int(request.query["partNumber"])][0]})
        if request.method == "DELETE":
            del self.uploads[upload]
            return Reply(204)
        listed = ElementTree.fromstring(bytes(request.body))
        listed = [(int(part.findtext("PartNumber")), part.findtext("ETag")) for part in listed]
        if listed != sorted(listed) or any(parts.get(n, [0])[0] != etag for n, etag in listed):
            return refusal(400, "InvalidPart")
        pieces = [parts[number][1] for number, _ in listed]
        if any(len(piece) < _SMALLEST_PART for piece in pieces[:-1]):
            return refusal(400, "EntityTooSmall")
        del self.uploads[upload]
        etag = self.store(key, b"".join(pieces))["etag"]
        return _xml("CompleteMultipartUploadResult", f"<ETag>{etag}</ETag>")

    def _list(self, query):
        prefix, after = query.get("prefix", ""), bytes.fromhex(query.get("continuation-token", ""))
        inside = (key.removeprefix(prefix) for key in self.objects if key.startswith(prefix))
        names = {prefix + "".join(name.partition(query["delimiter"])[:2]) for name in inside}
        names = sorted(name for name in names if name > after.decode())
        files, folders = "", ""
        for name in names[:_PAGE]:
            if name != prefix and name.endswith(query["delimiter"]):
                folders += f"<CommonPrefixes><Prefix>{escape(name)}</Prefix></CommonPrefixes>"
                continue
            found = self.objects[name]
            modified = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(found.modified))
            files += (
                f"<Contents><Key>{escape(name)}</Key><LastModified>{modified}</LastModified>"
                f"<ETag>{found.etag}</ETag><Size>{len(found.data)}</Size></Contents>"
            )
        more = ""
        if len(names) > _PAGE:
            token = names[_PAGE - 1].encode().hex()
            more = f"<NextContinuationToken>{token}</NextContinuationToken>"
        return _xml("ListBucketResult", more + files + folders)
