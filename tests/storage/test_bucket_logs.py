"""The engine logs what slows it down, below the level of a warning, and never a credential."""

import json
import logging

import pytest

import shardkeep as sk
from tests.support import proxy as faults
from tests.support.buckets import KEY, SECRET
from tests.support.loopback import refusal

pytestmark = [pytest.mark.bucket, pytest.mark.engine]


@pytest.fixture
def logged(caplog):
    """The messages so far, by the name of their level."""

    def by_level():
        assert all(record.levelno <= logging.INFO for record in caplog.records)
        for secret in ("hunter2", KEY, SECRET, "sig=", "Signature"):
            assert secret not in caplog.text
        return {
            level: "\n".join(r.getMessage() for r in caplog.records if r.levelname == level)
            for level in ("DEBUG", "INFO")
        }

    with caplog.at_level(logging.DEBUG, "shardkeep"):
        yield by_level


def echo(status, code):
    """A refusal that repeats the request, as S3's do."""
    return lambda proxy, request: refusal(status, code, f"{request.target} {request.headers}")


@pytest.mark.parametrize("cloud", ["s3", "azure"])
def test_retries_throttling_and_giving_up_are_logged(request, logged, cloud):
    folder = request.getfixturevalue(cloud)
    if cloud == "azure":
        # A SAS token signs the URL itself.
        options = {"endpoint": folder.endpoint, "sas_token": "sv=1&sig=hunter2"}
    else:
        options = folder.options | {"session_token": "hunter2"}
    rules = iter([echo(500, "InternalError"), faults.reset, echo(503, "SlowDown"), faults.deny])
    with faults.Proxy(folder.endpoint) as proxy:
        proxy.rule = lambda *sent: next(rules, echo(503, "SlowDown"))(*sent)
        options |= {"endpoint": folder.behind(proxy).endpoint}
        with pytest.raises(sk.StorageError, match="AccessDenied"):
            sk.load(folder / "a", storage_options=options)
        with pytest.raises(sk.StorageError, match="SlowDown"):
            sk.load(folder / "a", storage_options=options | {"retry_timeout": 0.05})
    assert "hunter2" in f"{proxy.log[0].target} {proxy.log[0].headers}"
    lines = logged()
    assert "try 1 failed, so trying again" in lines["DEBUG"]
    assert "500 InternalError" in lines["DEBUG"]
    assert "broke" in lines["DEBUG"]
    assert "://bucket: throttled on try 3" in lines["INFO"]
    assert "503 SlowDown. Gave up on try" in lines["INFO"]


def test_a_redirect_and_a_renewal_of_credentials_are_logged(s3, logged, tmp_path, monkeypatch):
    keys = {"AccessKeyId": KEY, "SecretAccessKey": SECRET, "Expiration": "2001-01-01T00:00:00Z"}
    # The shell's process id makes each session token a new one.
    printed = json.dumps(keys | {"SessionToken": "hunter2-'$$'"})
    (tmp_path / "keys.sh").write_text(f"echo '{printed}'")
    (tmp_path / "config").write_text(f"[profile p]\ncredential_process = sh {tmp_path}/keys.sh")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))

    def redirect_once(proxy, request):
        if len(proxy.log) == 1:
            return refusal(301, "PermanentRedirect", x_amz_bucket_region="eu-west-1")
        return refusal(403, "AccessDenied")

    with faults.Proxy(s3.endpoint) as proxy:
        proxy.rule = redirect_once
        options = {"endpoint": proxy.endpoint, "profile": "p"}
        # The redirect makes a new client, so only the second load renews its keys.
        for _ in range(2):
            with pytest.raises(sk.StorageError, match="AccessDenied"):
                sk.load(s3 / "a", storage_options=options)
    lines = logged()
    assert "s3://bucket: the bucket is in the region eu-west-1" in lines["INFO"]
    assert "s3://bucket: renewed the credentials" in lines["DEBUG"]
