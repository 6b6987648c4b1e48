"""Two hosts on this machine: network namespaces that are joined to each other, and to nothing else.

| Link | Host 0 | Host 1 |
|---|---|---|
| `eth0` | 192.0.2.1, fe80::1 | 192.0.2.2, fe80::2 |
| `ib0` | 198.51.100.1 | 198.51.100.2 |
"""

import contextlib
import shutil
import subprocess

import pytest

# It says that its namespace is there, and ends with its parent.
_HOLD = ["sh", "-c", "echo; exec cat"]


@contextlib.contextmanager
def two_hosts():
    """Yields, for each host, the words that start a command there."""
    if not all(map(shutil.which, ["unshare", "nsenter", "ip"])):
        pytest.skip("needs unshare, nsenter and ip")
    with contextlib.ExitStack() as stack:

        def hold(*command):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            holder = stack.enter_context(subprocess.Popen([*command, *_HOLD], **pipes))
            if not holder.stdout.readline():
                pytest.skip("this account may not make network namespaces")
            return holder.pid

        first = hold("unshare", "--map-root-user", "--net")
        second = hold(*_enter(first), "unshare", "--net")
        hosts = [_enter(first), _enter(second)]
        # A link gets another index on each host, as on real ones.
        _ip(
            hosts[0],
            f"link add name eth0 index 10 type veth peer name eth0 index 20 netns {second}",
            f"link add name ib0 index 11 type veth peer name ib0 index 21 netns {second}",
        )
        for number, host in enumerate(hosts, 1):
            _ip(
                host,
                "link set dev eth0 addrgenmode none",
                f"address add 192.0.2.{number}/24 dev eth0",
                f"address add fe80::{number}/64 dev eth0 nodad",
                f"address add 198.51.100.{number}/24 dev ib0",
                *(f"link set dev {name} up" for name in ("lo", "eth0", "ib0")),
            )
        yield hosts


def _enter(pid):
    return ["nsenter", f"--target={pid}", "--user", "--net", "--preserve-credentials"]


def _ip(host, *commands):
    subprocess.run([*host, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)
