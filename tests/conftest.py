import importlib
import os
import signal
import threading

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=8")
# The tests' programs are tiny, so optimising their machine code takes longer than running it.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
# Each further thread spins for a tenth of a second when NumPy is imported.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest

from tests.support import buckets

pytest.register_assert_rewrite("tests.support.oracle", "tests.orbax_api.under.common")
_nowhere = buckets.keep_off_the_clouds()
# A shell's background jobs ignore SIGINT, and so would the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
if os.environ.get("SHARDKEEP_POSE_AS"):
    importlib.import_module("tests.support.accelerators").guard_transfers()

MARKERS_OF_FIXTURES = {
    "job": "processes",
    "service": "processes",
    "s3_endpoint": "bucket",
    "azure_endpoint": "bucket",
}


def pytest_itemcollected(item):
    for fixture in MARKERS_OF_FIXTURES.keys() & item.fixturenames:
        item.add_marker(MARKERS_OF_FIXTURES[fixture])
    if any(map(item.get_closest_marker, ["processes", "bucket", "longest", "stress"])):
        item.add_marker("slow")


def pytest_collection_modifyitems(items):
    # If these ran last, one worker would still be at them when the others are done.
    items.sort(key=lambda item: item.get_closest_marker("longest") is None)


@pytest.fixture
def path(tmp_path):
    """Where no checkpoint is yet."""
    return tmp_path / "ckpt"


@pytest.fixture
def storage(monkeypatch):
    """Saves write nothing until this event is set."""
    from shardkeep._save import handshake

    is_open = threading.Event()
    begin = handshake.begin
    monkeypatch.setattr(handshake, "begin", lambda *a: (is_open.wait(60), begin(*a))[1])
    yield is_open
    is_open.set()


@pytest.fixture(scope="module")
def job():
    """Four processes with two devices each, shared by the tests of a module."""
    from tests.support.jobs import Job

    with Job(4) as job:
        yield job


@pytest.fixture(scope="session")
def s3_endpoint():
    with buckets.s3_server() as endpoint:
        yield endpoint


@pytest.fixture
def s3(s3_endpoint):
    """An empty folder in a bucket: `s3 / "name"` is a URL, for `s3.options` or `s3.env`."""
    return buckets.S3Prefix.fresh(s3_endpoint)


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    """An empty Hugging Face Hub on loopback, which this process and its children then use."""
    from tests.support import hub_mock

    with hub_mock.Hub() as server:
        hub_mock.direct(monkeypatch, server.endpoint, tmp_path_factory.mktemp("hub"))
        yield server


@pytest.fixture
def service(tmp_path):
    """The tier service, not yet started."""
    from tests.support.tier_service import Service

    service = Service(tmp_path)
    yield service
    service.kill()
