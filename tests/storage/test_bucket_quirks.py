"""Where a cloud's answers differ from what they seem to say."""

import dataclasses
import re

import numpy as np
import pytest

import shardkeep as sk
from tests.support import buckets, proxy as faults
from tests.support.loopback import Reply, refusal
from tests.support.oracle import assert_bits, flip, largest_pack, noise
from tests.support.proxy import when

pytestmark = [pytest.mark.bucket, pytest.mark.engine]


SMALL = noise((200, 200))


def is_copy(request):
    return "x-amz-copy-source" in request.headers


def is_batch(request):
    return request.query.get("comp") == "batch"


FALSE_SUCCESSES = {
    "error": refusal(200, "ServiceUnavailable"),
    "empty": Reply(200),
    "result": Reply(200, b"<CopyObjectResult><ETag>1</ETag></CopyObjectResult>"),
}


@pytest.mark.parametrize("reply", FALSE_SUCCESSES)
@pytest.mark.parametrize("times", [1, None])
def test_a_copy_that_did_not_happen_is_repeated_or_written(s3, reply, times):
    s3.save("a", SMALL)
    with faults.Proxy(s3.endpoint) as proxy:
        proxy.rule = when(is_copy, lambda *_: FALSE_SUCCESSES[reply], times)
        through = s3.behind(proxy).using(retry_timeout=120 if times else 0.1)
        report = through.save("b", SMALL, base=s3 / "a")
    assert proxy.rule.hits
    assert (report.written_bytes < 10_000) == (times == 1)
    s3.save("a", 0, overwrite=True)
    assert_bits(s3.load("b"), SMALL)


@pytest.mark.parametrize("reply", FALSE_SUCCESSES)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_file_is_not_deleted_after_a_copy_that_did_not_happen(s3, tmp_path, reply):
    for step in (1, 2):
        sk.save(tmp_path / str(step), noise((64, 64), seed=step))
    pack = largest_pack(tmp_path / "2")
    flip(pack, 100)
    s3.upload(tmp_path, "run")
    with faults.Proxy(s3.endpoint) as proxy:
        proxy.rule = when(
            lambda request: is_copy(request) and request.path.endswith(".pack"),
            lambda *_: FALSE_SUCCESSES[reply],
        )
        options = s3.behind(proxy).using(retry_timeout=0.1).options
        with sk.Checkpointer(s3 / "run", storage_options=options) as ckpt:
            assert ckpt.restore_or(np.zeros((64, 64), np.float32))[1] == 1
    assert proxy.rule.hits
    assert any(name.endswith(pack.name) for name in s3.names("run"))


def test_a_key_may_hold_the_words_of_an_error(s3):
    name, large = "SlowDown-InternalError-AccessDenied", noise((2200, 1024))
    with faults.Proxy(s3.endpoint) as proxy:
        s3.behind(proxy).using(retry_timeout=5).save(name, large, compression="none")
    posts = [next(iter(request.query)) for request in proxy.log if request.method == "POST"]
    assert posts == ["uploads", "uploadId", "delete"]
    assert_bits(s3.load(name), large)


def test_an_upload_whose_completion_fails_late_is_completed_again(s3):
    large = noise((2200, 1024))
    with faults.Proxy(s3.endpoint) as proxy:
        proxy.rule = when(
            lambda request: request.method == "POST" and "uploadId" in request.query,
            lambda *_: refusal(200, "SlowDown"),
            times=1,
        )
        s3.behind(proxy).save("a", large, compression="none")
    assert proxy.rule.hits
    assert_bits(s3.load("a"), large)


def test_gcs_may_throttle_each_write_to_a_name_that_was_just_written():
    writes = {}

    def is_too_soon(request):
        if request.method not in ("PUT", "DELETE"):
            return False
        writes[request.path] = writes.get(request.path, 0) + 1
        return writes[request.path] % 2 == 0

    with buckets.gcs_server() as endpoint, faults.Proxy(endpoint) as proxy:
        proxy.rule, gcs = when(is_too_soon, lambda *_: Reply(429)), buckets.gcs_prefix(endpoint)
        gcs.behind(proxy).save("a", SMALL)
        assert len(proxy.rule.hits) == 2
        assert_bits(gcs.load("a"), SMALL)


def run_two_steps(azure, proxy):
    options = azure.behind(proxy).options
    with sk.Checkpointer(azure.url, keep=sk.Last(1), storage_options=options) as ckpt:
        for step in (1, 2):
            ckpt.save(step, SMALL)
    with pytest.raises(sk.NotFoundError, match="does not exist"):
        azure.load("1")
    assert_bits(azure.load("2"), SMALL)


def test_retention_deletes_blobs_one_by_one_where_batches_are_refused(azure):
    with faults.Proxy(azure.endpoint) as proxy:
        proxy.rule = when(is_batch, lambda *_: refusal(400, "UnsupportedQueryParameter"))
        run_two_steps(dataclasses.replace(azure, url=azure / "a b+%20é"), proxy)


def test_a_deletion_that_is_throttled_inside_a_batch_is_known_for_that(azure):
    def throttle_inside(proxy, request):
        body = (
            "--b\r\nContent-Type: application/http\r\nContent-ID: 0\r\n\r\n"
            "HTTP/1.1 503 Busy\r\nContent-Type: application/xml\r\n\r\n"
            "<Error><Code>ServerBusy</Code></Error>\r\n--b--\r\n"
        )
        return Reply(202, body.encode(), {"content-type": "multipart/mixed; boundary=b"})

    with faults.Proxy(azure.endpoint) as proxy:
        proxy.rule = when(is_batch, throttle_inside, times=2)
        run_two_steps(azure, proxy)
    assert len(proxy.rule.hits) == 2
    assert not any(request.method == "DELETE" for request in proxy.log)


@pytest.mark.parametrize("kind", ["directory", "file"])
def test_retention_removes_a_steps_directory_from_a_data_lake_but_no_file_of_that_name(azure, kind):
    def entry(proxy, request):
        headers = {"etag": '"1"', "last-modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
        status = 202 if request.method == "DELETE" else 200
        return Reply(status, headers=headers | {"x-ms-resource-type": kind})

    with faults.Proxy(azure.endpoint) as proxy:
        proxy.rule = when(lambda request: re.search(f"{azure.key}/1$", request.path), entry)
        run_two_steps(azure, proxy)
    methods = [request.method for request in proxy.rule.hits]
    assert methods == {"directory": ["HEAD", "DELETE"], "file": ["HEAD"]}[kind]


def test_the_endpoint_of_another_azure_service_is_not_taken_for_storage(azure, monkeypatch):
    monkeypatch.delenv("AZURE_STORAGE_ENDPOINT")
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_NAME")
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_KEY")
    connection = f"AccountName={buckets.ACCOUNT};AccountKey={buckets.ACCOUNT_KEY}"
    monkeypatch.setenv(
        "AZURE_STORAGE_CONNECTION_STRING", f"{connection};BlobEndpoint={azure.endpoint}"
    )
    with faults.Proxy(azure.endpoint) as other:
        other.rule = faults.deny
        monkeypatch.setenv("AZURE_ENDPOINT", other.endpoint)
        sk.save(azure / "a", 1)
    assert (azure.load("a"), other.log) == (1, [])


def test_a_listing_that_repeats_a_page_ends_with_an_error(s3):
    page = b"<IsTruncated>true</IsTruncated><NextContinuationToken>1</NextContinuationToken>"
    reply = Reply(200, b"<ListBucketResult>" + page + b"</ListBucketResult>")
    with faults.Proxy(s3.endpoint) as proxy:
        proxy.rule = when(lambda request: "list-type" in request.query, lambda *_: reply)
        ckpt = sk.Checkpointer(s3 / "run", storage_options=s3.behind(proxy).options)
        with pytest.raises(sk.StorageError, match="repeats a page"):
            ckpt.steps()


def test_a_zonal_bucket_is_named_as_the_cause():
    message = "<Message>This bucket requires appendable objects.</Message>"
    with buckets.gcs_server() as endpoint, faults.Proxy(endpoint) as proxy:
        proxy.rule = when(
            lambda request: request.method in ("PUT", "POST"),
            lambda *_: refusal(400, "InvalidArgument", message),
        )
        with pytest.raises(sk.StorageError, match=r"is zonal .* Use a regional bucket"):
            buckets.gcs_prefix(endpoint).behind(proxy).save("a", SMALL)
