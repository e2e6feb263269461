"""The artifact proxy, with files on the server's disk and on S3.

The S3 behind the server is reached through a relay, which plays the firewall and the clock for signed URLs, and
refuses unsigned headers as AWS does.
"""

import http.client
import itertools
import random
import shutil
import tempfile
import uuid
from contextlib import closing
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import boto3
import pytest
import torch
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from mlflow.utils import rest_utils

from modelops.base.errors import MissingError, PermanentError, StoreError
from modelops.base.limits import MIB
from modelops.registry.artifacts.locate import artifact_location
from modelops.registry.artifacts.proxy import api
from modelops.registry.client.store import Store
from modelops.storage.transfer import upload_files
from modelops.tensors.streams import read_chunks
from tests.conftest import Registry
from tests.support import servers
from tests.support.command_line import ok
from tests.support.web import web_server

CONTENT = random.Random(0).randbytes(MIB) * 21 + b"end"
WEIGHTS = torch.arange(4_200_000, dtype=torch.float64)
CAST = ("--apply", "cast", "--dtype", "float32")


def unsigned_headers(path, headers):
    """The headers that AWS wants signed, and that the URL does not sign. MinIO and moto let them pass."""
    [allowed] = parse_qs(urlsplit(path).query)["X-Amz-SignedHeaders"]
    names = {name.lower() for name in headers}
    return {name for name in names if name == "content-md5" or name.startswith("x-amz-")} - {*allowed.split(";")}


def signed_again(request, headers):
    """Headers for a request of the server whose body the relay has changed."""
    changed = AWSRequest(request.command, f"http://{headers['Host']}{request.path}", {}, request.body)
    S3SigV4Auth(boto3.Session().get_credentials(), "s3", "us-east-1").add_auth(changed)
    return {"Host": headers["Host"], **dict(changed.headers.items())}


@pytest.fixture(scope="module")
def _behind_the_server(s3_endpoint, empty_database, tmp_path_factory):
    def forward(request):
        is_signed = "X-Amz-Signature" in request.path
        if is_signed and unsigned_headers(request.path, request.headers):
            request.reply(403)
            return
        if is_signed and relay.stops(request):
            return
        with closing(http.client.HTTPConnection(urlsplit(s3_endpoint).netloc)) as s3:
            headers = {name: value for name, value in request.headers.items() if name != "Expect"}
            if b"kms-" in request.body and request.command == "POST":
                request.body = request.body.replace(b"kms-", b"")
                headers = signed_again(request, headers)
            s3.request(request.command, request.path, request.body, headers)
            reply = s3.getresponse()
            headers = {name: value for name, value in reply.getheaders() if name != "Transfer-Encoding"}
            if is_signed and request.command == "PUT" and relay.masks_etags:
                headers = {name: value.replace('"', '"kms-', 1) for name, value in headers.items()}
            request.reply(reply.status, reply.read(), headers)

    folder = tmp_path_factory.mktemp("proxy")
    shutil.copy(empty_database, folder)
    with web_server(forward) as relay:
        relay.s3, relay.bucket = boto3.client("s3", endpoint_url=s3_endpoint), f"proxied-{uuid.uuid4().hex[:8]}"
        relay.s3.create_bucket(Bucket=relay.bucket)
        relay.database = folder / "mlflow.db"
        with servers.mlflow_server(folder, {"MLFLOW_S3_ENDPOINT_URL": relay.url}, f"s3://{relay.bucket}") as url:
            yield relay, url


@pytest.fixture(autouse=True)
def _knows_no_route(monkeypatch):
    monkeypatch.setattr(api, "_routes", {})


@pytest.fixture
def relay(_behind_the_server):
    relay, _ = _behind_the_server
    relay.stops, relay.masks_etags, relay.log = lambda request: False, False, []
    yield relay
    assert not relay.s3.list_multipart_uploads(Bucket=relay.bucket).get("Uploads")


@pytest.fixture
def s3_behind(_behind_the_server, relay, monkeypatch):
    """A server that keeps its files on S3. This process's own S3 settings lead nowhere."""
    registry = Registry(_behind_the_server[1], f"model-{uuid.uuid4().hex[:8]}")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", registry.uri)
    return registry


@pytest.fixture
def proxied(monkeypatch):
    """The method and the size of each request in which the server itself carries a file's bytes."""
    carried, send = [], rest_utils._get_http_response_with_retries

    def counting(method, url, *args, **options):
        reply = send(method, url, *args, **options)
        if "/mlflow-artifacts/artifacts/" in url and method in ("GET", "PUT"):
            headers = reply.headers if method == "GET" else reply.request.headers
            carried.append((method, int(headers.get("Content-Length", len(CONTENT)))))
        return reply

    monkeypatch.setattr(rest_utils, "_get_http_response_with_retries", counting)
    return carried


@pytest.fixture
def large():
    torch.save({"w": WEIGHTS}, "large.pt")
    return Path("large.pt")


def signed(relay, method):
    return [(path, headers) for used, path, headers, _ in relay.log if used == method and "X-Amz-Signature" in path]


def folder_in(registry):
    model = registry.client.create_logged_model(Store.at().experiment_id)
    return artifact_location(Store.at(), model.artifact_location)


def test_server_with_a_disk_gives_ranges_for_structure_and_one_download_for_data(server, large, proxied):
    ok("import", large, "--name", server.name)
    proxied.clear()
    ok("inspect", f"{server.name}@v1"), ok("transform", "--model", f"{server.name}@v1", *CAST, "--dry-run")
    assert sum(size for _, size in proxied) < MIB / 2
    assert ok("verify", f"{server.name}@v1")["ok"]
    assert proxied.count(("GET", large.stat().st_size)) == 1


def test_s3_behind_the_server_is_streamed_without_keys_or_temporary_disk(s3_behind, relay, large, proxied, monkeypatch):
    name = s3_behind.name
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "mkdtemp", lambda **_: pytest.fail("a temporary folder was made"))
        replies = [ok("import", large, "--name", name), ok("transform", "--model", f"{name}@v1", *CAST)]
    assert max(size for _, size in proxied) < MIB
    assert signed(relay, "PUT") and not any(unsigned_headers(*request) for request in signed(relay, "PUT"))

    relay.log.clear()
    ok("inspect", f"{name}@v2")
    spans = [headers["Range"].removeprefix("bytes=").split("-") for _, headers in signed(relay, "GET")]
    assert 0 < sum(int(last) - int(first) for first, last in spans) < MIB / 2

    ok("pull", f"{name}@v2", "--output", "out")
    assert torch.equal(torch.load("out/large.pt")["w"], WEIGHTS.float())
    keys = [item["Key"] for item in relay.s3.list_objects_v2(Bucket=relay.bucket)["Contents"] if item["Size"] < MIB]
    stored = [relay.s3.get_object(Bucket=relay.bucket, Key=key)["Body"].read() for key in keys]
    stored += [path.read_bytes() for path in relay.database.parent.glob("mlflow.db*")]
    assert not any(b"X-Amz-" in content for content in [*stored, str(replies).encode()])


@pytest.mark.parametrize("firewall", [lambda request: request.hang_up(), lambda request: request.reply(403)])
def test_storage_out_of_reach_is_tried_once_and_the_server_carries_the_files(s3_behind, relay, firewall):
    relay.stops = lambda request: firewall(request) or True
    for folder in (folder_in(s3_behind), folder_in(s3_behind)):
        upload_files({"a#": CONTENT[:MIB]}, folder)
        assert not folder.is_streamed and folder.child("a_x0023_").read_bytes(MIB) == CONTENT[:MIB]
    assert len({path for path, _ in signed(relay, "PUT")}) == 1 >= len({path for path, _ in signed(relay, "GET")})


def test_mlflows_settings_turn_signed_urls_off(s3_behind, relay, monkeypatch):
    monkeypatch.setenv("MLFLOW_ENABLE_PROXY_MULTIPART_UPLOAD", "false")
    monkeypatch.setenv("MLFLOW_ENABLE_PROXY_MULTIPART_DOWNLOAD", "False")
    folder = folder_in(s3_behind)
    folder.child("a").write_bytes(b"a")
    assert not folder.is_streamed and folder.child("a").read_bytes(1) == b"a"
    assert not signed(relay, "PUT") and not signed(relay, "GET")


def test_url_that_expires_during_a_read_is_renewed_for_the_same_file_only(s3_behind, relay, proxied):
    file, counter = folder_in(s3_behind).child("a"), itertools.count(1)
    file.write_bytes(CONTENT[:MIB])
    relay.stops = lambda request: next(counter) % 3 == 0 and (request.reply(403) or True)
    with closing(file.open()) as opened:
        for offset in range(900_000, 0, -200_000):
            assert opened.read(offset, 9) == CONTENT[offset : offset + 9]
        assert [method for method, _ in proxied] == ["PUT"]
        file.write_bytes(bytes(MIB))
        with pytest.raises(StoreError, match="replaced while"):
            opened.read(500_000, 9)
    with pytest.raises(MissingError):
        folder_in(s3_behind).child("a").open()


@pytest.mark.parametrize("part", [1, 2])
def test_upload_whose_urls_expire_is_finished_through_the_server(s3_behind, relay, part, proxied):
    folder = folder_in(s3_behind)
    assert folder.is_streamed
    relay.stops = lambda request: f"partNumber={part}&" in request.path and (request.reply(403) or True)
    with folder.child("a").create() as sink:
        for start in range(0, len(CONTENT), 5 * MIB):
            sink.write(CONTENT[start : start + 5 * MIB])
    assert proxied == [("PUT", len(CONTENT))]
    with closing(folder.child("a").open()) as file:
        assert b"".join(read_chunks(file)) == CONTENT


@pytest.mark.parametrize("masks_etags", [False, True])
def test_parts_are_read_back_only_if_their_etags_are_not_their_md5s(s3_behind, relay, proxied, masks_etags):
    file, relay.masks_etags = folder_in(s3_behind).child("a"), masks_etags
    file.write_bytes(CONTENT)
    assert bool(signed(relay, "GET")) == masks_etags and proxied == []
    assert file.read_bytes(len(CONTENT)) == CONTENT


@pytest.mark.parametrize(("part", "masks_etags"), [(1, False), (2, False), (2, True)])
def test_part_that_changes_on_its_way_fails_the_upload_and_leaves_no_file(s3_behind, relay, part, masks_etags):
    def flip_a_bit(request):
        if f"partNumber={part}&" in request.path:
            request.body = request.body[:-1] + bytes([request.body[-1] ^ 1])

    folder = folder_in(s3_behind)
    relay.stops, relay.masks_etags = flip_a_bit, masks_etags
    with pytest.raises(StoreError, match="came back changed"):
        folder.child("a").write_bytes(CONTENT)
    assert folder.files() is None


def test_failed_upload_is_cancelled_and_a_killed_one_is_found_again(s3_behind, relay):
    folder = folder_in(s3_behind)
    with pytest.raises(KeyboardInterrupt), folder.child("data/a").create() as sink:
        sink.write(CONTENT[: 16 * MIB])
        raise KeyboardInterrupt
    assert not relay.s3.list_multipart_uploads(Bucket=relay.bucket).get("Uploads")

    (never_ended := folder.child("data/a").create()).__enter__().begin()
    assert relay.s3.list_multipart_uploads(Bucket=relay.bucket)["Uploads"]
    folder.abort_uploads()
    assert not relay.s3.list_multipart_uploads(Bucket=relay.bucket).get("Uploads") and never_ended
    assert folder.files() is None


@pytest.mark.parametrize(("status", "cause"), [(401, "MLFLOW_TRACKING_USERNAME"), (403, "permission")])
def test_refusal_by_the_proxy_is_permanent(store, status, cause):
    with web_server(lambda request: request.reply(status)) as web:
        file = artifact_location(Store.at(), f"{web.url}/api/2.0/mlflow-artifacts/artifacts/1").child("a")
        for use in (file.files, file.open, file.remove, lambda: file.write_bytes(b"a")):
            with pytest.raises(PermanentError) as raised:
                use()
            assert cause in raised.value.hint
