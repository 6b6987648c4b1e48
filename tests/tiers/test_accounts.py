"""What the tier service keeps from other accounts on its machine."""

import json
import shutil
import stat

import pytest
import requests

import shardkeep as sk
from shardkeep.tiers import Client
from tests.support.loopback import Reply, Server
from tests.support.oracle import assert_same
from tests.support.tier_service import tree

pytestmark = pytest.mark.engine


def post(service, name, headers=None, **fields):
    body = {"execution_id": "run", "step": 1} | fields
    url = f"{service.url}/{name}"
    return requests.post(url, json=body, headers=headers, proxies={"http": ""}, timeout=100)


def token_file(service):
    return service.state.with_name(f"{service.state.name}.token")


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_only_what_deletes_or_replaces_needs_the_services_own_token(service):
    client = service.start()
    sk.save(post(service, "resolve").json()["path"], tree(1))
    assert post(service, "finalize").json() == {"status": "ok"}
    durable = client.wait("run", 1).durable_path
    for name, fields in [
        ("delete", {}),
        ("delete", {"after": 1}),
        ("delete", {"keep_files": True}),
        ("/delete/", {}),
        ("add_metrics", {"metrics": {"loss": 0}}),
    ]:
        assert post(service, name, **fields).status_code == 401
    with pytest.raises(sk.StorageError, match="SHARDKEEP_TOKEN"):
        Client(service.url, token="wrong").delete("run", 1)
    assert_same(sk.load(durable), tree(1))
    assert service.states() == {1: "durable"}

    assert mode(token_file(service)) == mode(service.state) == 0o600
    secret = json.loads(token_file(service).read_text())["token"]
    assert post(service, "delete", {"Authorization": f"Bearer {secret}"}).status_code == 200
    service.settles({})


def test_a_client_finds_the_new_token_after_a_restart(service):
    client = service.start()
    for step in (1, 2):
        service.save(step)
    client.delete("run", 1)
    earlier = token_file(service).read_text()
    service.start("--listen", service.url.removeprefix("http://"))
    assert json.loads(token_file(service).read_text())["token"] not in earlier
    client.delete("run", 2)
    service.settles({})


@pytest.mark.parametrize("private", [None, ".", "run", "run/1"])
def test_the_copies_of_a_private_step_are_private(service, private):
    client = service.start("--lease", "0")
    sk.save(client.resolve("run", 1), tree(1))
    usual = mode(service.fast / "run/1")
    if private is not None:
        (service.fast / private).chmod(0o700)
    client.finalize("run", 1)
    client.wait("run", 1)
    shutil.rmtree(service.fast / "run/1")
    client.prefetch("run", 1)
    assert_same(sk.load(client.wait("run", 1).path), tree(1))
    for tier in (service.durable, service.fast):
        assert mode(tier / "run/1") == (usual if private is None else 0o700)


class Refuser(Server):
    """Another server, which names a token's file in its refusals as the service does."""

    def __init__(self, file):
        super().__init__()
        self.file, self.headers = file, []

    def answer(self, request):
        self.headers += [name.lower() for name in request.headers]
        return Reply(401, json.dumps({"error": "no", "token_file": str(self.file)}).encode())

    def is_sent_a_token(self):
        self.headers.clear()
        with pytest.raises(sk.StorageError, match="401"):
            Client(self.endpoint).delete("run", 1)
        return "authorization" in self.headers


def test_the_token_goes_only_to_the_running_service_that_made_it(service):
    service.start()
    file = token_file(service)
    with Refuser(file) as other:
        assert not other.is_sent_a_token()
        # From here on, the file is as if the service listened where the other server does.
        fields = json.loads(file.read_text()) | {"port": int(other.endpoint.rpartition(":")[2])}
        file.write_text(json.dumps(fields | {"holder": f"{1:016x}-1-{0:016x}"}))
        assert not other.is_sent_a_token()
        file.write_text(json.dumps(fields))
        assert other.is_sent_a_token()
        file.chmod(0o644)
        assert not other.is_sent_a_token()
        file.chmod(0o600)
        service.kill()
        assert not other.is_sent_a_token()
