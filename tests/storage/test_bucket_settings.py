"""Where credentials and endpoints come from, and that they never show."""

import base64
import json
import logging
import os
import shlex
import ssl
import sys

import pytest
import trustme

import shardkeep as sk
from tests.support import buckets, proxy as faults
from tests.support.buckets import KEY, SECRET
from tests.support.loopback import Reply, refusal
from tests.support.oracle import assert_bits, noise

pytestmark = pytest.mark.engine


@pytest.fixture
def profile(s3, tmp_path, monkeypatch):
    """Writes the entries of the profile in use, which is all that the environment then offers."""
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "training")
    return lambda entries: (tmp_path / "config").write_text(f"[profile training]\n{entries}")


def program(path, source):
    path.write_text(f"#!{sys.executable}\nimport sys\n{source}")
    path.chmod(0o755)
    return shlex.quote(str(path))


def printed_keys(**more):
    keys = {"Version": 1, "AccessKeyId": KEY, "SecretAccessKey": SECRET} | more
    return f"open(__file__ + '.runs', 'a').write('x')\nprint({json.dumps(keys)!r})"


def test_a_profile_gives_keys(s3, profile):
    profile(f"aws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}")
    sk.save(s3 / "a", 1)
    assert s3.load("a") == 1


@pytest.mark.parametrize(
    ("expiry", "is_renewed"),
    [
        ("2200-01-01T00:00:00Z", False),
        ("2001-01-01T00:00:00Z", True),
        # As Python prints a `datetime`.
        ("2001-01-01 00:00:00+00:00", True),
    ],
)
def test_a_profiles_program_runs_again_only_when_its_keys_expire(
    s3, profile, tmp_path, expiry, is_renewed
):
    s3.save("a", 1)
    keys = printed_keys(Expiration=expiry)
    profile(f"credential_process = {program(tmp_path / 'get keys', keys)}")
    assert [sk.load(s3 / "a"), sk.load(s3 / "a")] == [1, 1]
    assert (len((tmp_path / "get keys.runs").read_text()) > 1) == is_renewed


def test_a_profile_with_a_login_goes_through_the_aws_command(s3, profile, tmp_path, monkeypatch):
    profile("sso_session = work")
    check = "assert sys.argv[2::2] == ['export-credentials', '--profile=training']\n"
    program(tmp_path / "aws", check + printed_keys())
    monkeypatch.setenv("PATH", str(tmp_path))
    sk.save(s3 / "a", 1)
    assert s3.load("a") == 1


def test_no_credentials_is_a_clear_error(s3, profile, tmp_path):
    failing = program(tmp_path / "fails", "sys.exit('hunter2')")
    for entries, cause in [
        ("", "METADATA_DISABLED"),
        (f"credential_process = {failing} hunter2", "ended"),
    ]:
        profile(entries)
        with pytest.raises(sk.StorageError, match=f"found no credentials .*{cause}") as caught:
            sk.load(s3 / "a")
        assert "hunter2" not in str(caught.value)


@pytest.mark.bucket
def test_googles_default_credentials_sign_a_token(tmp_path, monkeypatch):
    key = trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem.bytes().decode()
    account = {"private_key": key, "private_key_id": "1", "client_email": "me@example.test"}
    (tmp_path / "account.json").write_text(json.dumps(account | {"type": "service_account"}))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "account.json"))
    monkeypatch.delenv("GOOGLE_BEARER_TOKEN")

    def admit(proxy, request):
        claims = request.headers["authorization"].split(".")[1]
        assert json.loads(base64.urlsafe_b64decode(f"{claims}=="))["iss"] == "me@example.test"
        request.headers["authorization"] = f"Bearer {SECRET}"
        return proxy.forward(request)

    with buckets.gcs_server() as endpoint, faults.Proxy(endpoint) as proxy:
        proxy.rule, folder = admit, buckets.gcs_prefix(endpoint)
        sk.save(folder / "a", 1, storage_options={"endpoint": proxy.endpoint, "retry_timeout": 1})
        assert folder.load("a") == 1


def test_tls_needs_a_trusted_certificate(s3, tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    array = noise((2200, 1024))
    with faults.Proxy(s3.endpoint).secure(context) as proxy:
        with pytest.raises(sk.StorageError, match=r"cannot reach .*certificate"):
            s3.behind(proxy).using(retry_timeout=0.01).save("a", array)
        trusting = s3.behind(proxy).using(ca_bundle=tmp_path / "ca.pem")
        trusting.save("a", array, compression="none")
        assert_bits(trusting.load("a"), array)
    parts = [request.headers for request in proxy.log if "partNumber" in request.query]
    assert [part["x-amz-content-sha256"] for part in parts] == ["UNSIGNED-PAYLOAD"] * 2


def in_ireland(proxy, request):
    if "/eu-west-1/" in request.headers["authorization"]:
        return proxy.forward(request)
    return refusal(301, "PermanentRedirect", x_amz_bucket_region="eu-west-1")


def test_a_wrong_region_is_named_and_a_missing_one_is_found(s3):
    with faults.Proxy(s3.endpoint) as proxy:
        proxy.rule = in_ireland
        with pytest.raises(sk.StorageError, match=r"region is wrong: .* is in eu-west-1"):
            s3.behind(proxy).using(region="us-west-2").save("a", 1)
        assert len(proxy.log) == 1
        s3.behind(proxy).save("a", 1)
    assert s3.load("a") == 1


def test_the_environments_region_gives_way_to_the_buckets(s3, monkeypatch):
    monkeypatch.setenv("AWS_REGION", "us-west-2")
    with faults.Proxy(s3.endpoint) as proxy:
        proxy.rule = in_ireland
        s3.behind(proxy).save("a", 1)
    regions = [request.headers["authorization"].split("/")[2] for request in proxy.log]
    assert (regions[0], set(regions[1:])) == ("us-west-2", {"eu-west-1"})
    assert s3.load("a") == 1


def test_what_a_server_echoes_reaches_neither_errors_nor_logs(s3, caplog):
    def echo(proxy, request):
        return refusal(403, "SignatureDoesNotMatch", f"<Request>{request.headers}</Request>")

    with faults.Proxy(s3.endpoint) as proxy, caplog.at_level(logging.DEBUG, "shardkeep"):
        proxy.rule = echo
        options = s3.behind(proxy).using(session_token="hunter2").options
        error = sk.save_async(s3 / "a", 1, storage_options=options).exception()
    assert [request.headers["x-amz-security-token"] for request in proxy.log] == ["hunter2"]
    assert "credentials were refused" in caplog.text
    for secret in ("hunter2", KEY, SECRET):
        assert secret not in f"{error!r} {caplog.text}"


def test_a_server_that_is_no_object_store_is_a_clear_error(s3):
    with faults.Proxy(s3.endpoint) as proxy:
        proxy.rule = lambda *_: Reply(200, b"Welcome")
        with pytest.raises(sk.StorageError, match="not an object store's"):
            s3.behind(proxy).using(retry_timeout=0.05).load("a")


def test_an_endpoint_that_refuses_connections_is_named():
    # The environment of all tests points at such a port.
    with pytest.raises(sk.StorageError, match=r"cannot reach 127\.0\.0\.1:\d+: Connection refused"):
        sk.load("s3://bucket/a", storage_options={"retry_timeout": 0.05})


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        ("s3://", {}, "name of a bucket"),
        ("s3://me:hunter2@bucket/a", {}, "only a bucket and a path"),
        ("az://bucket/a?sv=1&sig=hunter2", {}, "only a bucket and a path"),
        ("s3://bucket/a/../b", {}, r"cannot hold `\.\.`"),
        ("s3://bucket/a\\b", {}, "cannot hold a backslash"),
        ("https://host/a?token=hunter2", {}, "https:// is not supported"),
        ("s3://bucket/a", {"secert": "hunter2"}, '"secert", which s3:// does not take'),
        ("s3://bucket/a", {"endpoint": "hunter2"}, "endpoint must look like"),
        (
            "s3://bucket/a",
            {"key": "a", "secret": "b", "token": "hunter2\nx"},
            "token has characters",
        ),
        ("s3://bucket/a", {"secret": "hunter2"}, "Missing AccessKeyId"),
        ("s3://bucket/a", {"profile": "absent"}, 'profile "absent" does not exist'),
        ("s3://bucket/a", {"unsigned_payload": "hunter2"}, "unusable"),
        ("s3://bucket/a", {"retry_timeout": -1}, "must be seconds"),
        ("s3://bucket/a", {"max_connections": 0}, "must be a positive integer"),
        ("gs://bucket/a", {"service_account_key": '"hunter2"'}, "unusable"),
        ("gs://bucket/a", {"service_account": '{"private_key": "hunter2"}'}, "unusable"),
        ("az://bucket/a", {"account_key": "hunter2!"}, "unusable"),
    ],
)
def test_bad_settings_are_explained_without_their_values(url, options, message):
    with pytest.raises(sk.CheckpointError, match=message) as caught:
        sk.save(url, 1, storage_options=options)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_a_url_that_was_turned_into_a_path_is_not_saved_on_this_disk(tmp_path, monkeypatch, scheme):
    monkeypatch.chdir(tmp_path)
    url = f"{scheme}://bucket/run?sig=hunter2"
    for path in os.path.abspath(url), tmp_path / url, f"./{url}":
        for call in sk.Checkpointer, sk.load, lambda path: sk.save(path, {"step": 1}):
            with pytest.raises(sk.MismatchError, match=f"the URL itself, {scheme}://") as caught:
                call(path)
            assert "hunter2" not in str(caught.value)
    assert not list(tmp_path.iterdir())
