"""Object stores on loopback, which the tests and benchmarks start and stop."""

import atexit
import base64
import contextlib
import dataclasses
import email.utils
import hmac
import os
import pathlib
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
import uuid
import warnings
from xml.etree import ElementTree

import shardkeep as sk
from tests.support.gcs_mock import GcsMock
from tests.support.paths import ROOT
from tests.support.s3_client import S3Client

TOOLS = ROOT / ".tools"
KEY, SECRET, BUCKET = "shardkeep-test-key", "shardkeep-test-secret", "bucket"
ACCOUNT, ACCOUNT_KEY = "shardkeep", base64.b64encode(SECRET.encode()).decode()


@dataclasses.dataclass(frozen=True)
class Prefix:
    """A folder in a bucket. Reach it with `options` as `storage_options`, or with `env`."""

    url: str
    options: dict
    env: dict

    def __truediv__(self, name):
        return f"{self.url}/{name}"

    @property
    def endpoint(self):
        return self.options["endpoint"]

    def save(self, name, tree, **options):
        return sk.save(self / name, tree, storage_options=self.options, **options)

    def load(self, name, like=None, **options):
        return sk.load(self / name, like, storage_options=self.options, **options)

    def using(self, **options):
        return dataclasses.replace(self, options=self.options | options)

    def behind(self, proxy):
        """The same folder, reached through `proxy`."""

        def moved(values):
            server = "/".join(self.endpoint.split("/")[:3])
            return {name: value.replace(server, proxy.endpoint) for name, value in values.items()}

        return dataclasses.replace(self, options=moved(self.options), env=moved(self.env))

    @property
    def key(self):
        return self.url.split("/", 3)[3]


class S3Prefix(Prefix):
    """With a client of its own, to look at what is stored and to put files there."""

    @classmethod
    def fresh(cls, endpoint):
        options = {"endpoint": endpoint, "access_key_id": KEY, "secret_access_key": SECRET}
        env = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
        }
        return cls(f"s3://{BUCKET}/{uuid.uuid4().hex}", options, env)

    def request(self, method, name, body=b"", **query):
        path = f"/{BUCKET}" if name is None else f"/{BUCKET}/{self.key}/{name}"
        with S3Client(self.endpoint, KEY, SECRET) as client:
            return client.request(method, path, body, query)

    def _keys(self, folder, tag, **query):
        prefix = f"{self.key}/{folder}/".replace("//", "/")
        reply = ElementTree.fromstring(self.request("GET", None, prefix=prefix, **query))
        assert reply.findtext("{*}IsTruncated") != "true"
        keys = (entry.findtext("{*}Key") for entry in reply.findall(f"{{*}}{tag}"))
        return sorted(key.removeprefix(prefix) for key in keys if key.startswith(prefix))

    def names(self, folder=""):
        """All objects under `folder`, by their path from there."""
        return self._keys(folder, "Contents", **{"list-type": "2"})

    def unfinished_uploads(self):
        return self._keys("", "Upload", uploads="")

    def upload(self, path, name):
        """Copies a local file or folder to `name`, and returns its URL."""
        path = pathlib.Path(path)
        for file in filter(pathlib.Path.is_file, [path, *path.rglob("*")]):
            self.request("PUT", (name / file.relative_to(path)).as_posix(), file.read_bytes())
        return self / name

    def download(self, folder, path):
        for name in self.names(folder):
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_bytes(self.request("GET", f"{folder}/{name}"))
        return path


def gcs_prefix(endpoint):
    env = {"GOOGLE_BASE_URL": endpoint, "GOOGLE_BEARER_TOKEN": SECRET}
    return Prefix(f"gs://{BUCKET}/{uuid.uuid4().hex}", {"endpoint": endpoint, "token": SECRET}, env)


def azure_prefix(endpoint):
    options = {"endpoint": endpoint, "account_name": ACCOUNT, "account_key": ACCOUNT_KEY}
    env = {
        "AZURE_STORAGE_ENDPOINT": endpoint,
        "AZURE_STORAGE_ACCOUNT_NAME": ACCOUNT,
        "AZURE_STORAGE_ACCOUNT_KEY": ACCOUNT_KEY,
    }
    return Prefix(f"az://{BUCKET}/{uuid.uuid4().hex}", options, env)


def keep_off_the_clouds():
    """Gives every cloud static credentials, and an endpoint of ours that refuses connections.

    So a test that forgets its options fails without looking for a cloud or its metadata server.
    """
    reserved = socket.socket()
    atexit.register(reserved.close)
    reserved.bind(("127.0.0.1", 0))
    nowhere = f"http://127.0.0.1:{reserved.getsockname()[1]}"
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "CLOUDSDK_", "AZURE_")):
            del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL=nowhere,
        AWS_ACCESS_KEY_ID="nobody",
        AWS_SECRET_ACCESS_KEY="nothing",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_EC2_METADATA_SERVICE_ENDPOINT=nowhere,
        AWS_ENDPOINT_URL_STS=nowhere,
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        GOOGLE_BASE_URL=nowhere,
        GOOGLE_BEARER_TOKEN="nothing",
        GCE_METADATA_HOST=nowhere.removeprefix("http://"),
        GCE_METADATA_IP=nowhere.removeprefix("http://"),
        IDENTITY_ENDPOINT=nowhere,
        AZURE_STORAGE_ENDPOINT=nowhere,
        AZURE_STORAGE_ACCOUNT_NAME="nobody",
        AZURE_STORAGE_ACCOUNT_KEY="bm90aGluZw==",
        no_proxy="127.0.0.1",
        NO_PROXY="127.0.0.1",
    )
    return reserved


def find_tool(name):
    folders = [TOOLS / "seaweedfs/bin", TOOLS / "node_modules/.bin", os.environ["PATH"]]
    return shutil.which(name, path=os.pathsep.join(map(str, folders)))


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for one in sockets:
            one.bind(("127.0.0.1", 0))
        return [one.getsockname()[1] for one in sockets]


@contextlib.contextmanager
def running(command, prepare, env=None):
    """A server in a folder of its own, once `prepare` has got through to it."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        env = os.environ | (env or {})
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 180
            while True:
                try:
                    prepare()
                    break
                except OSError as error:
                    if process.poll() is not None or time.monotonic() > deadline:
                        log.seek(0)
                        output = log.read()[-3000:].decode(errors="replace")
                        raise RuntimeError(f"{command[0]} did not start:\n{output}") from error
                    time.sleep(0.2)
            yield
        finally:
            process.kill()
            process.wait()


@contextlib.contextmanager
def s3_server():
    """The endpoint of SeaweedFS, or of moto where that is not installed."""
    port, *others = free_ports(8)
    if weed := find_tool("weed"):
        roles = [
            f"{role}.port{kind}" for role in ("master", "volume", "filer") for kind in ("", ".grpc")
        ]
        command = [
            *(weed, "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"),
            *(f"-{role}={n}" for role, n in zip([*roles, "s3.port.grpc"], others, strict=True)),
            *(f"-s3.port={port}", "-s3.port.iceberg=0", "-master.telemetry=false"),
            *("-volume.max=64", "-master.volumeSizeLimitMB=512"),
        ]
    else:
        warnings.warn("SeaweedFS is not installed, so moto stands in for S3", stacklevel=1)
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    endpoint = f"http://127.0.0.1:{port}"

    def prepare():
        with S3Client(endpoint, KEY, SECRET) as client:
            if f"<Name>{BUCKET}<".encode() not in client.request("GET", "/"):
                client.request("PUT", f"/{BUCKET}")
            # From the second write on, a new SeaweedFS holds writes back until it is 15 s old.
            for _ in range(2):
                client.request("PUT", f"/{BUCKET}/ready", b"ready" * 1000)

    env = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
    try:
        with running(command, prepare, env):
            yield endpoint
    finally:
        for number in (port, *others):
            for left in pathlib.Path("/tmp").glob(f"seaweedfs-*-{number}.sock"):
                left.unlink()


@contextlib.contextmanager
def gcs_server():
    with GcsMock(BUCKET, SECRET) as mock:
        yield mock.endpoint


@contextlib.contextmanager
def azure_server():
    """The endpoint of Azurite, which must be installed."""
    (port,) = free_ports(1)
    command = [
        *(find_tool("azurite-blob"), "--blobHost", "127.0.0.1", "--blobPort", str(port)),
        *("--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"),
    ]
    endpoint = f"http://127.0.0.1:{port}/{ACCOUNT}"

    def create_container():
        headers = {"x-ms-date": email.utils.formatdate(usegmt=True), "x-ms-version": "2021-08-06"}
        lines = ["PUT", *[""] * 11, *(f"{name}:{value}" for name, value in headers.items())]
        lines += [f"/{ACCOUNT}/{ACCOUNT}/{BUCKET}", "restype:container"]
        signature = hmac.digest(SECRET.encode(), "\n".join(lines).encode(), "sha256")
        headers["authorization"] = f"SharedKey {ACCOUNT}:{base64.b64encode(signature).decode()}"
        url = f"{endpoint}/{BUCKET}?restype=container"
        urllib.request.urlopen(urllib.request.Request(url, None, headers, method="PUT")).close()

    with running(command, create_container, {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{ACCOUNT_KEY}"}):
        yield endpoint
