"""A process that reads from many hosts, and has few file descriptors."""

import contextlib
import errno
import os
import resource

import pytest

from shardkeep import _engine
from tests.support import scripts

TOKEN = "a-token-for-this-test"
HOSTS = 100


@pytest.fixture
def hosts(run):
    """The arguments of `open_step`: many servers, of which only the last has the step."""
    with run.open() as ckpt:
        ckpt.maybe_save(2, 1)
    name = run.step_folder(0).name
    parts = _engine.parse_local_name(name)
    folders = [run.top / "empty"] * (HOSTS - 1) + [run.folder(0)]
    servers = [
        _engine.PeerServer(str(folder), parts.directory, [parts.run], "127.0.0.1:0", TOKEN)
        for folder in folders
    ]
    yield [run.top / "reader", name, *(server.address for server in servers)]


def open_step(folder, name, *addresses):
    """Asks each host in turn for the root."""
    _engine.LocalStep(folder, name, TOKEN).open("the step", addresses, {}, folder)


@contextlib.contextmanager
def spare_descriptors(count):
    """In a script: no more than so many can be opened."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    taken = []
    with contextlib.suppress(OSError):
        while True:
            taken.append(os.dup(0))
    for _ in range(count):
        os.close(taken.pop())
    try:
        yield
    finally:
        for descriptor in taken:
            os.close(descriptor)


@pytest.mark.processes
def test_few_connections_stay_open_however_many_hosts_were_asked(hosts):
    script = f"""
        from {__name__} import open_step
        open_step(*sys.argv[1:3], sys.argv[-1])
        before = len(os.listdir("/dev/fd"))
        open_step(*sys.argv[1:])
        print(len(os.listdir("/dev/fd")) - before)
    """
    assert int(scripts.run(script, *hosts)[0]) < HOSTS / 2


@pytest.mark.processes
def test_a_lack_of_descriptors_is_not_blamed_on_a_host(hosts):
    script = f"""
        from {__name__} import TOKEN, _engine, open_step, spare_descriptors
        # This starts the network's threads, which need descriptors too.
        server = _engine.PeerServer(sys.argv[1], 0, [], "127.0.0.1:0", TOKEN)
        with spare_descriptors(0):
            try:
                open_step(*sys.argv[1:3], sys.argv[-1])
            except sk.StorageError as error:
                print(error.errno, error)
        # Idle connections make room for new ones.
        with spare_descriptors(6):
            open_step(*sys.argv[1:])
    """
    printed, _ = scripts.run(script, *hosts)
    assert printed.startswith(f"{errno.EMFILE} ")
    assert "does not answer" not in printed
