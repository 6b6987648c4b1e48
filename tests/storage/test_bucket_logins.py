"""Credentials that a service hands out and that expire, against mocks of those services."""

import base64
import dataclasses
import json
import ssl
import sys
from urllib.parse import parse_qsl, unquote

import pytest
import trustme
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

import shardkeep as sk
from tests.support import buckets, proxy as faults
from tests.support.buckets import KEY, SECRET
from tests.support.loopback import Reply, Server, refusal

pytestmark = [pytest.mark.bucket, pytest.mark.engine]


FAR, PAST = "2200-01-01T00:00:00Z", "2001-01-01T00:00:00Z"


class Service(Server):
    """A login service. `respond(request)` answers, unless a reply is waiting in `first`."""

    def __init__(self):
        super().__init__()
        self.log, self.first, self.respond = [], [], None

    def answer(self, request):
        self.log.append(request)
        return self.first.pop(0) if self.first else self.respond(request)


def as_json(value, status=200):
    return Reply(status, json.dumps(value).encode())


def form(request):
    return dict(parse_qsl(request.body.decode()))


@pytest.fixture(autouse=True)
def no_static_credentials(monkeypatch, tmp_path):
    """The metadata servers stay on loopback, as in all tests."""
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "GOOGLE_BEARER_TOKEN"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture
def service():
    with Service() as service:
        yield service


@pytest.fixture
def sts(s3, tmp_path, monkeypatch):
    """AWS's token service, for a web identity that the environment names."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    (tmp_path / "identity").write_text("hunter2")
    keys = (
        f"<Credentials><AccessKeyId>{KEY}</AccessKeyId><SecretAccessKey>{SECRET}</SecretAccessKey>"
        f"<SessionToken/><Expiration>{FAR}</Expiration></Credentials>"
    )
    body = f"<R><AssumeRoleWithWebIdentityResult>{keys}</AssumeRoleWithWebIdentityResult></R>"
    with Service().secure(context) as sts:
        sts.respond = lambda _: Reply(body=body.encode())
        monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
        monkeypatch.setenv("AWS_ENDPOINT_URL_STS", sts.endpoint)
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.pem"))
        monkeypatch.setenv("AWS_ROLE_ARN", "role")
        monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "identity"))
        yield sts


def test_a_login_that_sts_throttles_is_tried_again(s3, sts):
    codes = ["Throttling", "ThrottlingException", "IDPCommunicationError", "InvalidIdentityToken"]
    sts.first = [refusal(400, code) for code in codes]
    sk.save(s3 / "a", 1)
    assert (s3.load("a"), len(sts.log)) == (1, 5)


def test_a_login_that_sts_refuses_fails_at_once(s3, sts):
    sts.first = [refusal(400, "ExpiredTokenException", "<Message>hunter2</Message>")]
    with pytest.raises(sk.StorageError, match="answered 400 ExpiredTokenException") as caught:
        sk.save(s3 / "a", 1)
    assert len(sts.log) == 1
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("token", [None, "hunter2"])
def test_a_containers_agent_gives_keys_until_they_expire(s3, service, monkeypatch, token):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{service.endpoint}/{token}")
    if token:
        monkeypatch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN", token)
    keys = {"AccessKeyId": KEY, "SecretAccessKey": SECRET}
    service.first = [Reply(503), as_json(keys | {"Expiration": PAST})]
    service.respond = lambda _: as_json(keys | {"Expiration": FAR})
    sk.save(s3 / "a", 1)
    assert sk.load(s3 / "a") == 1
    assert [request.headers.get("authorization") for request in service.log] == [token] * 3


@pytest.fixture
def gcs():
    """A proxy before a bucket, which admits only the token in its attribute `token`."""

    def admit(proxy, request):
        if request.headers["authorization"] != f"Bearer {proxy.token}":
            return refusal(401, "AuthenticationRequired")
        request.headers["authorization"] = f"Bearer {SECRET}"
        return proxy.forward(request)

    with buckets.gcs_server() as endpoint, faults.Proxy(endpoint) as proxy:
        proxy.rule, proxy.token, proxy.url = admit, "granted", buckets.gcs_prefix(endpoint).url
        proxy.options = {"endpoint": proxy.endpoint}
        yield proxy


def test_a_token_file_is_read_again_during_a_run(gcs, tmp_path):
    file = tmp_path / "token"
    with sk.Checkpointer(gcs.url, storage_options=gcs.options | {"token_file": file}) as ckpt:
        # It is empty while it is being rewritten, and then the last token serves.
        for step, text in enumerate(["first\n", "second\n", ""]):
            file.write_text(text)
            gcs.token = text.strip() or gcs.token
            ckpt.save(step, step)
            ckpt.wait()
        assert ckpt.steps() == [0, 1, 2]


@pytest.fixture
def credentials(service, tmp_path, monkeypatch):
    """Writes Google's credentials file: by default, for an identity token that is in a file."""
    (tmp_path / "identity").write_text("hunter2\n")
    service.respond = lambda _: as_json({"access_token": "granted", "expires_in": 3600})
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "credentials.json"))
    document = {
        "type": "external_account",
        "audience": "//pools/mine",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{service.endpoint}/token",
        "credential_source": {"file": str(tmp_path / "identity")},
    }
    return lambda **more: (tmp_path / "credentials.json").write_text(json.dumps(document | more))


def test_a_federated_token_is_renewed_with_the_newest_identity(gcs, service, credentials, tmp_path):
    def exchange(request):
        return as_json({"access_token": f"for-{form(request)['subject_token']}", "expires_in": 0})

    credentials()
    service.respond, service.first = exchange, [as_json({"error": "quota_exceeded"}, 429)]
    with sk.Checkpointer(gcs.url, storage_options=gcs.options) as ckpt:
        for step in (1, 2):
            (tmp_path / "identity").write_text(f"identity{step}\n")
            gcs.token = f"for-identity{step}"
            ckpt.save(step, step)
            ckpt.wait()
        assert ckpt.steps() == [1, 2]
    assert form(service.log[0]) == {
        "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
        "requested_token_type": "urn:ietf:params:oauth:token-type:access_token",
        "scope": "https://www.googleapis.com/auth/cloud-platform",
        "audience": "//pools/mine",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "subject_token": "identity1",
    }


def test_an_identity_from_a_url_can_impersonate_a_service_account(gcs, service, credentials):
    credentials(
        credential_source={
            "url": f"{service.endpoint}/identity",
            "headers": {"Metadata": "True"},
            "format": {"type": "json", "subject_token_field_name": "value"},
        },
        service_account_impersonation_url=f"{service.endpoint}/me:generateAccessToken",
    )
    service.first = [
        as_json({"value": "a&b=c"}),
        as_json({"access_token": "federated"}),
        as_json({"accessToken": "granted", "expireTime": FAR}),
    ]
    sk.save(gcs.url, 1, storage_options=gcs.options)
    identity, exchange, impersonation = service.log
    assert identity.headers["metadata"] == "True"
    assert form(exchange)["subject_token"] == "a&b=c"
    assert impersonation.headers["authorization"] == "Bearer federated"


@pytest.mark.parametrize("source", ["authorized_user", "service_account"])
def test_impersonated_credentials_work(gcs, service, credentials, source):
    key = trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem.bytes().decode()
    fields = {
        "authorized_user": {"client_id": "id", "client_secret": "s", "refresh_token": "hunter2"},
        "service_account": {"private_key": key, "private_key_id": "1", "client_email": "a@b.test"},
    }[source]
    credentials(
        type="impersonated_service_account",
        source_credentials=fields | {"type": source, "token_uri": f"{service.endpoint}/token"},
        service_account_impersonation_url=f"{service.endpoint}/me:generateAccessToken",
        delegates=["deputy"],
    )
    reply = {"access_token": "user", "accessToken": "granted", "expireTime": FAR}
    service.respond = lambda _: as_json(reply)
    sk.save(gcs.url, 1, storage_options=gcs.options)
    assert json.loads(service.log[-1].body)["delegates"] == ["deputy"]
    bearer = service.log[-1].headers["authorization"]
    if source == "authorized_user":
        assert (form(service.log[0])["refresh_token"], bearer) == ("hunter2", "Bearer user")
    else:
        assert b"a@b.test" in base64.urlsafe_b64decode(f"{bearer.split('.')[1]}==")


@pytest.mark.parametrize("origin", ["environment", "instance"])
def test_an_aws_identity_is_proved_to_google(gcs, service, credentials, monkeypatch, origin):
    # This URL is only signed. Google would be the one to send a request there.
    url = "https://sts.{region}.test?Action=GetCallerIdentity&Version=2011-06-15"
    source = {"environment_id": "aws1", "regional_cred_verification_url": url}
    for field in ("url", "region_url", "imdsv2_session_token_url"):
        source[field] = f"{service.endpoint}/{field}"
    credentials(credential_source=source)
    if origin == "environment":
        monkeypatch.setenv("AWS_REGION", "eu-west-1")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        monkeypatch.setenv("AWS_SESSION_TOKEN", "a+b")
    else:
        service.first = [Reply(body=text) for text in (b"session", b"eu-west-1a", b"role")]
        service.first += [as_json({"AccessKeyId": KEY, "SecretAccessKey": SECRET, "Token": "a+b"})]
    sk.save(gcs.url, 1, storage_options=gcs.options)
    *lookups, exchange = service.log
    asked = [(r.path, r.headers["x-aws-ec2-metadata-token"]) for r in lookups[1:]]
    paths = ["/region_url", "/url", "/url/role"] if origin == "instance" else []
    assert asked == [(path, "session") for path in paths]

    proof = json.loads(unquote(form(exchange)["subject_token"]))
    headers = {header["key"]: header["value"] for header in proof["headers"]}
    authorization = headers.pop("Authorization")
    assert proof["url"] == url.format(region="eu-west-1")
    assert headers["x-goog-cloud-target-resource"] == "//pools/mine"
    assert headers["x-amz-security-token"] == "a+b"
    request = AWSRequest(proof["method"], proof["url"], headers)
    request.context["timestamp"] = headers["x-amz-date"]
    signer = SigV4Auth(Credentials(KEY, SECRET), "sts", "eu-west-1")
    text = signer.string_to_sign(request, signer.canonical_request(request))
    assert authorization.endswith(f"Signature={signer.signature(text, request)}")


def test_a_program_gives_the_identity_only_if_that_is_allowed(
    gcs, service, credentials, tmp_path, monkeypatch
):
    (tmp_path / "identity.py").write_text(
        "import json, os\n"
        "audience = os.environ['GOOGLE_EXTERNAL_ACCOUNT_AUDIENCE']\n"
        "print(json.dumps({'version': 1, 'success': True, 'id_token': audience}))"
    )
    command = f"'{sys.executable}' '{tmp_path}/identity.py'"
    credentials(credential_source={"executable": {"command": command}})
    with pytest.raises(sk.StorageError, match="ALLOW_EXECUTABLES=1"):
        sk.save(gcs.url, 1, storage_options=gcs.options)
    monkeypatch.setenv("GOOGLE_EXTERNAL_ACCOUNT_ALLOW_EXECUTABLES", "1")
    sk.save(gcs.url, 1, storage_options=gcs.options)
    assert [form(request)["subject_token"] for request in service.log] == ["//pools/mine"]


@pytest.fixture
def program(credentials, tmp_path, monkeypatch):
    """Writes credentials that run a shell script, whose cache is the file `cache`."""
    monkeypatch.setenv("GOOGLE_EXTERNAL_ACCOUNT_ALLOW_EXECUTABLES", "1")
    executable = {"command": f"sh '{tmp_path}/login.sh'", "output_file": str(tmp_path / "cache")}

    def write(script, **more):
        (tmp_path / "login.sh").write_text(script)
        credentials(credential_source={"executable": executable}, **more)

    return write


def identity(token, **more):
    """What a program prints, or leaves in its cache."""
    kind = "urn:ietf:params:oauth:token-type:jwt"
    return json.dumps({"version": 1, "success": True, "token_type": kind, "id_token": token} | more)


@pytest.mark.parametrize(
    ("cached", "taken"),
    [
        (identity("cached", expiration_time=2**33), "cached"),
        (identity("cached", expiration_time=1), "printed"),
        (identity("cached", expiration_time=2**33, success=False), "printed"),
        (identity("cached"), "printed"),
        ("{", "printed"),
    ],
)
def test_a_programs_cache_serves_while_it_is_valid(gcs, service, program, tmp_path, cached, taken):
    (tmp_path / "cache").write_text(cached)
    program(f"echo '{identity('printed')}'")
    sk.save(gcs.url, 1, storage_options=gcs.options)
    assert [form(request)["subject_token"] for request in service.log] == [taken]


def test_a_program_is_told_whom_to_impersonate_and_may_answer_in_its_cache(gcs, service, program):
    answer = identity("'$GOOGLE_EXTERNAL_ACCOUNT_IMPERSONATED_EMAIL'")
    program(
        f"echo '{answer}' > \"$GOOGLE_EXTERNAL_ACCOUNT_OUTPUT_FILE\"",
        service_account_impersonation_url=f"{service.endpoint}/v1/me@a.test:generateAccessToken",
    )
    reply = {"access_token": "federated", "accessToken": "granted", "expireTime": FAR}
    service.respond = lambda _: as_json(reply)
    sk.save(gcs.url, 1, storage_options=gcs.options)
    assert form(service.log[0])["subject_token"] == "me@a.test"


@pytest.mark.parametrize(
    ("fields", "message"), [({"expiration_time": 1}, "expired"), ({"version": 2}, "version")]
)
def test_a_programs_unusable_token_is_not_sent(gcs, service, program, fields, message):
    program(f"echo '{identity('hunter2', **fields)}'")
    with pytest.raises(sk.StorageError, match=message):
        sk.save(gcs.url, 1, storage_options=gcs.options)
    assert not service.log


@pytest.mark.parametrize("found", ["federated", "service account", "nothing"])
def test_gclouds_folder_can_be_moved(gcs, service, credentials, tmp_path, monkeypatch, found):
    """The credentials in the home folder are another identity's, and must never be used."""
    name = "application_default_credentials.json"
    home, moved = tmp_path / ".config/gcloud", tmp_path / "moved"
    for folder in (home, moved):
        folder.mkdir(parents=True)
    credentials(token_url=f"{service.endpoint}/home")
    (tmp_path / "credentials.json").rename(home / name)
    if found == "federated":
        credentials()
        (tmp_path / "credentials.json").rename(moved / name)
    elif found == "service account":
        key = trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem.bytes().decode()
        account = {"private_key": key, "private_key_id": "1", "client_email": "a@b.test"}
        (moved / name).write_text(json.dumps(account | {"type": "service_account"}))
        # It signs its own token.
        gcs.rule = lambda proxy, request: proxy.forward(
            dataclasses.replace(
                request, headers=request.headers | {"authorization": f"Bearer {SECRET}"}
            )
        )
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS")
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(moved))
    monkeypatch.setenv("GCE_METADATA_HOST", service.endpoint.removeprefix("http://"))
    sk.save(gcs.url, 1, storage_options=gcs.options)
    asked = [(request.path, request.headers.get("metadata-flavor")) for request in service.log]
    if found == "federated":
        assert asked == [("/token", None)]
    elif found == "nothing":
        assert asked == [("/computeMetadata/v1/instance/service-accounts/default/token", "Google")]
    else:
        claims = gcs.log[0].headers["authorization"].split(".")[1]
        assert b"a@b.test" in base64.urlsafe_b64decode(f"{claims}==")


@pytest.mark.parametrize("source", ["HTTP_PROXY", "all_proxy", "proxy_url"])
def test_requests_for_loopback_never_go_to_a_proxy(gcs, service, credentials, monkeypatch, source):
    credentials()
    for name in ("no_proxy", "NO_PROXY", "http_proxy", "HTTP_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with Service() as proxy:
        proxy.respond = lambda _: refusal(403, "SeenByTheProxy")
        options = dict(gcs.options)
        if source == "proxy_url":
            options[source] = proxy.endpoint
        else:
            monkeypatch.setenv(source, proxy.endpoint)
        sk.save(gcs.url, 1, storage_options=options)
    assert (len(service.log), proxy.log) == (1, [])


def test_other_requests_still_go_to_the_proxy(service):
    service.respond = lambda _: refusal(403, "SeenByTheProxy")
    options = {"endpoint": "http://bucket.invalid", "token": SECRET, "proxy_url": service.endpoint}
    with pytest.raises(sk.StorageError, match="SeenByTheProxy"):
        sk.load("gs://bucket/a", storage_options=options)


@pytest.mark.parametrize(
    ("fields", "reply", "message"),
    [
        ({}, as_json({"error": "invalid_grant", "why": "hunter2"}, 400), "400 invalid_grant"),
        ({}, as_json({"access_token": "hunter2\n"}), "gave none"),
        ({}, Reply(200, b"hunter2" * 200_000), "gave none"),
        ({"audience": None}, None, "lacks audience"),
        ({"credential_source": {"file": "/dev/zero"}}, None, "file too large"),
        ({"credential_source": {"file": "/dev/null"}}, None, "token is empty"),
        ({"credential_source": {"environment_id": "aws9"}}, None, "unknown environment_id"),
    ],
)
def test_a_failed_federation_says_why(gcs, service, credentials, fields, reply, message):
    credentials(**fields)
    service.respond = lambda _: reply
    with pytest.raises(sk.StorageError, match=message) as caught:
        sk.save(gcs.url, 1, storage_options=gcs.options)
    assert "hunter2" not in str(caught.value)
    assert not gcs.log
