"""What goes over the wire, seen by a stand-in for S3."""

import itertools
import json
from pathlib import Path

import pytest
import urllib3
from botocore.response import StreamingBody

from modelops.base.errors import MissingError, PermanentError, StoreError
from modelops.base.limits import GIB, MIB
from modelops.storage.s3.client import s3_client
from modelops.storage.s3.location import S3Location, _Upload
from tests.support.web import web_server

FILE = S3Location("s3://models/a.pt")
EXTRA = "MLFLOW_S3_UPLOAD_EXTRA_ARGS"


def plain_s3(request):
    if request.command in ("GET", "HEAD") and "/a.pt" in request.path:
        request.send_file(b"weights")
    else:
        request.reply(200, b"<R><UploadId>1</UploadId></R>" * (request.command != "PUT"), {"ETag": '"one"'})


def error(request, status, code):
    request.reply(status, f"<Error><Code>{code}</Code><Message>No.</Message></Error>".encode())


@pytest.fixture(scope="module")
def _server():
    with web_server(plain_s3) as web:
        yield web


@pytest.fixture
def s3(_server, monkeypatch):
    monkeypatch.setenv("MLFLOW_S3_ENDPOINT_URL", _server.url)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    _server.answer, _server.log = plain_s3, []
    return _server


def test_parts_have_one_size_however_the_file_is_written(s3):
    with FILE.create() as sink:
        for size in (3 * MIB, 1, 31 * MIB, 15 * MIB):
            sink.write(bytes(size))
    parts = {path: int(headers["Content-Length"]) for method, path, headers, _ in s3.log if method == "PUT"}
    assert [parts[path] for path in sorted(parts)] == [16 * MIB] * 3 + [MIB + 1]


@pytest.mark.parametrize("size", [0, 155 * GIB, 157 * GIB, 5000 * GIB])
def test_any_file_that_s3_takes_fits_in_its_number_of_parts(s3, size):
    upload = _Upload("", {}, size)
    assert upload.most_parts <= 10_000 and upload.part_bytes <= 5 * GIB
    assert upload.most_parts * upload.part_bytes >= size + GIB


def test_owner_payer_and_key_go_with_every_request_that_takes_them(s3, monkeypatch):
    key = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32}
    monkeypatch.setenv(EXTRA, json.dumps({**key, "RequestPayer": "requester", "StorageClass": "STANDARD_IA"}))
    monkeypatch.setenv("MLFLOW_S3_EXPECTED_BUCKET_OWNER", "123")
    FILE.write_bytes(b"weights"), FILE.write_bytes(bytes(16 * MIB)), FILE.files(), FILE.read_bytes(9), FILE.remove()
    for method, path, headers, _ in s3.log:
        assert (headers["x-amz-expected-bucket-owner"], headers["x-amz-request-payer"]) == ("123", "requester")
        assert ("x-amz-server-side-encryption-customer-key-MD5" in headers) == path.startswith("/models/a.pt")
        is_start = (method, path) in [("PUT", "/models/a.pt"), ("POST", "/models/a.pt?uploads")]
        assert ("x-amz-storage-class" in headers) == is_start

    s3.answer = lambda request: request.reply(400) if "customer-key" in str(request.headers) else plain_s3(request)
    assert FILE.read_bytes(9) == b"weights"  # an object that was stored without a key


@pytest.mark.parametrize("algorithm", ["CRC32", "SHA256"])
def test_checksum_algorithm_is_used(bucket, algorithm, monkeypatch):
    monkeypatch.setenv(EXTRA, json.dumps({"ChecksumAlgorithm": algorithm}))
    for size in (5, 17 * MIB):
        S3Location(f"s3://{bucket}/a.pt").write_bytes(bytes(size))
        head = s3_client().head_object(Bucket=bucket, Key="a.pt", ChecksumMode="ENABLED")
        assert head["ContentLength"] == size and head[f"Checksum{algorithm}"]


def test_mlflows_client_settings_are_used(s3, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENTAL_S3_SIGNATURE_VERSION", "unsigned")
    assert FILE.read_bytes(9) == b"weights"
    assert not any("Authorization" in headers for _, _, headers, _ in s3.log)
    monkeypatch.setenv("MLFLOW_BOTO_CLIENT_ADDRESSING_STYLE", "virtual")
    assert s3_client().meta.config.s3["addressing_style"] == "virtual"


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        (EXTRA, "{", "not JSON"),
        (EXTRA, "[1]", "not a JSON object"),
        (EXTRA, '{"Acl": "private"}', "has Acl"),
        (EXTRA, '{"ACL": 1}', "ACL"),
        ("MODELOPS_S3_TIMEOUT", "soon", "MODELOPS_S3_TIMEOUT"),
        ("MLFLOW_BOTO_CLIENT_ADDRESSING_STYLE", "short", "addressing style"),
        ("AWS_PROFILE", "absent", "absent"),
    ],
)
def test_bad_setting_is_named_and_is_permanent(s3, name, value, cause, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(PermanentError, match=cause):
        FILE.write_bytes(b"weights")


def test_slow_down_is_waited_out_unless_the_aws_config_says_otherwise(s3, monkeypatch):
    counter = itertools.count(1)
    s3.answer = lambda request: error(request, 503, "SlowDown") if next(counter) % 7 else plain_s3(request)
    FILE.write_bytes(b"weights")
    assert len(s3.log) == 7

    Path("config").write_text("[default]\nmax_attempts = 2\nretry_mode = legacy\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(Path("config").absolute()))
    with pytest.raises(StoreError, match="SlowDown") as raised:
        FILE.write_bytes(b"weights")
    assert (len(s3.log), raised.value.retryable, s3_client().meta.config.retries["mode"]) == (9, True, "legacy")


def test_tls_error_within_a_reply_is_retried_and_then_reported(s3, monkeypatch):
    read, faults = StreamingBody.read, [1]

    def failing(body, *args):
        if faults:
            faults.pop()
            raise urllib3.exceptions.SSLError("bad record mac")
        return read(body, *args)

    monkeypatch.setattr(StreamingBody, "read", failing)
    assert FILE.read_bytes(9) == b"weights"
    faults += [1] * 3
    with pytest.raises(StoreError, match="bad record mac") as raised:
        FILE.read_bytes(9)
    assert raised.value.retryable


def test_403_for_a_key_that_the_listing_lacks_means_no_such_file(s3):
    s3.answer = lambda request: request.reply(403) if request.command == "HEAD" else plain_s3(request)
    for use in (FILE.files, FILE.open):
        with pytest.raises(MissingError):
            use()
