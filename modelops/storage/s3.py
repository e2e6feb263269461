"""Objects on S3, with boto3's usual settings and MLflow's."""

import base64
import functools
import json
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    IncompleteReadError,
    ReadTimeoutError,
    ResponseStreamingError,
)
from zlib_ng import zlib_ng

from modelops.core.dtypes import Chunk
from modelops.core.errors import InputError, MissingError, ModelopsError, StoreError
from modelops.core.limits import MIB
from modelops.core.streams import Sink
from modelops.core.text import without_credentials
from modelops.storage.location import Location, safe_path
from modelops.storage.ranged import RangedFile

_PART_BYTES = 16 * MIB
_PARTS_IN_FLIGHT = 6
_SETTINGS_HINT = "check the AWS credentials and MLFLOW_S3_ENDPOINT_URL."


def s3_client() -> Any:
    """One for each process and each set of settings. A forked child must not share its parent's connections."""
    settings = tuple(sorted(item for item in os.environ.items() if item[0].startswith(("AWS_", "MLFLOW_S3_"))))
    try:
        return _client_for(os.getpid(), settings)
    except ValueError as error:
        raise StoreError(f"cannot use S3: {without_credentials(str(error))}.", _SETTINGS_HINT) from error


def require_answer(bucket: str | None) -> None:
    """Raise unless that bucket can be reached or, given None, the endpoint."""
    with _errors("reach", f"the bucket {bucket}" if bucket else "the S3 endpoint"):
        s3_client().head_bucket(Bucket=bucket) if bucket else s3_client().list_buckets()


@functools.lru_cache(maxsize=4)
def _client_for(process: int, settings: tuple[tuple[str, str], ...]) -> Any:
    config = Config(
        connect_timeout=3,
        read_timeout=int(os.environ.get("MODELOPS_S3_TIMEOUT", "30")),
        retries=None if "AWS_MAX_ATTEMPTS" in os.environ else {"mode": "standard", "total_max_attempts": 3},
        max_pool_connections=32,
        # Each upload carries a CRC that the server checks, so hashing it again for the signature adds nothing.
        s3={"payload_signing_enabled": False},
    )
    return boto3.Session().client(
        "s3",
        endpoint_url=os.environ.get("MLFLOW_S3_ENDPOINT_URL") or None,
        verify=False if os.environ.get("MLFLOW_S3_IGNORE_TLS", "").lower() in ("true", "1") else None,
        config=config,
    )


@contextmanager
def _errors(action: str, uri: str) -> Iterator[None]:
    try:
        yield
    except ClientError as error:
        code, message = (error.response.get("Error", {}).get(key) for key in ("Code", "Message"))
        if code in ("404", "NoSuchKey", "NoSuchBucket") and action == "read":
            # Without its bucket, nothing is known of a file: the endpoint may be the wrong one.
            kind = InputError if code == "NoSuchBucket" else MissingError
            raise kind(f"{uri} does not exist.", "check the bucket and the key.") from error
        if code in ("412", "PreconditionFailed"):
            raise StoreError(f"{uri} was replaced while it was being read.", "run it again.") from error
        if code in ("XMinioStorageFull", "QuotaExceeded", "507"):
            raise StoreError(f"cannot {action} {uri}: the storage is full (no space left).") from error
        raise StoreError(f"cannot {action} {uri}: S3 answered {code} ({message}).", _SETTINGS_HINT) from error
    except BotoCoreError as error:
        raise StoreError(f"cannot {action} {uri}: {without_credentials(str(error))}.", _SETTINGS_HINT) from error


class S3Location(Location):
    def __init__(self, uri: str) -> None:
        self._bucket, _, key = uri.removeprefix("s3://").partition("/")
        if not self._bucket or "@" in self._bucket or ":" in self._bucket:
            raise InputError(f"{without_credentials(uri)} does not start with a plain bucket name.", _SETTINGS_HINT)
        self._key = key.rstrip("/")
        self._prefix = f"{self._key}/" if self._key else ""
        self.uri = f"s3://{self._bucket}/{self._key}"

    def child(self, path: str) -> "S3Location":
        return S3Location(f"s3://{self._bucket}/{self._prefix}{safe_path(path)}")

    def files(self) -> dict[str, int] | None:
        if self._key:
            with suppress(InputError), _errors("read", self.uri):
                s3_client().head_object(Bucket=self._bucket, Key=self._key)
                return None
        found = {key.removeprefix(self._prefix): size for key, size in self._objects("read") if not key.endswith("/")}
        if not found:
            raise MissingError(f"{self.uri} does not exist.", "check the bucket and the key.")
        return found

    def open(self) -> RangedFile:
        with _errors("read", self.uri):
            client = s3_client()
            head = client.head_object(Bucket=self._bucket, Key=self._key)
        version = head.get("VersionId") if head.get("VersionId") != "null" else None
        pinned = {"Bucket": self._bucket, "Key": self._key, "IfMatch": head["ETag"]}

        def fetch(start: int, stop: int, retries: int = 2) -> bytes:
            with _errors("read", self.uri):
                body = client.get_object(Range=f"bytes={start}-{stop - 1}", **pinned)["Body"]
                try:
                    content: bytes = body.read()
                except (IncompleteReadError, ReadTimeoutError, ResponseStreamingError):
                    # boto3 retries a request, but not a reply that breaks off.
                    if not retries:
                        raise
                    return fetch(start, stop, retries - 1)
            if len(content) != stop - start:
                raise StoreError(f"{self.uri} gave {len(content):,} bytes where {stop - start:,} were asked for.")
            return content

        identity = f"s3-version:{version}" if version else f"etag:{head['ETag']}"
        return RangedFile(self.uri, head["ContentLength"], identity, fetch)

    @contextmanager
    def create(self) -> Iterator[Sink]:
        with _errors("write", self.uri):
            upload = _Upload(self.uri, {"Bucket": self._bucket, "Key": self._key})
        try:
            yield upload
            upload.finish()
        except BaseException:
            upload.abort()
            raise

    def abort_uploads(self) -> None:
        with _errors("clean up", self.uri):
            client = s3_client()
            # Asked for a prefix, MinIO lists only the uploads of that exact key.
            for page in client.get_paginator("list_multipart_uploads").paginate(Bucket=self._bucket):
                for upload in page.get("Uploads", ()):
                    if upload["Key"].startswith(self._prefix):
                        client.abort_multipart_upload(
                            Bucket=self._bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                        )

    def upload_sizes(self) -> list[int]:
        with _errors("list the uploads of", self.uri):
            client, sizes = s3_client(), []
            for page in client.get_paginator("list_multipart_uploads").paginate(Bucket=self._bucket):
                for upload in page.get("Uploads", ()):
                    if upload["Key"].startswith(self._prefix):
                        target = {"Bucket": self._bucket, "Key": upload["Key"], "UploadId": upload["UploadId"]}
                        pages = client.get_paginator("list_parts").paginate(**target)
                        sizes.append(sum(part["Size"] for parts in pages for part in parts.get("Parts", ())))
            return sizes

    def remove(self) -> None:
        self.abort_uploads()
        keys = [{"Key": key} for key, _ in self._objects("clean up")]
        with _errors("clean up", self.uri):
            for start in range(0, len(keys), 1000):
                s3_client().delete_objects(Bucket=self._bucket, Delete={"Objects": keys[start : start + 1000]})

    def _objects(self, action: str) -> list[tuple[str, int]]:
        with _errors(action, self.uri):
            pages = s3_client().get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=self._prefix)
            return [(item["Key"], item["Size"]) for page in pages for item in page.get("Contents", ())]


class _Upload:
    """One PUT for a small object, and otherwise a multipart upload with a few parts in flight."""

    def __init__(self, uri: str, target: dict[str, str]) -> None:
        self._uri, self._target, self._client = uri, target, s3_client()
        try:
            self._extra = json.loads(os.environ.get("MLFLOW_S3_UPLOAD_EXTRA_ARGS") or "{}")
        except ValueError as error:
            raise StoreError(f"cannot write {uri}: MLFLOW_S3_UPLOAD_EXTRA_ARGS is not JSON ({error}).") from None
        self._checksums = self._client.meta.config.request_checksum_calculation != "when_required"
        self._pool = ThreadPoolExecutor(_PARTS_IN_FLIGHT, thread_name_prefix="modelops-upload")
        self._pending: list[Chunk] = []
        self._pending_bytes = 0
        self._in_flight: deque[Future[dict[str, Any]]] = deque()
        self._parts: list[dict[str, Any]] = []

    def write(self, chunk: Chunk) -> None:
        self._pending.append(chunk)
        self._pending_bytes += len(chunk)
        # S3 takes at most 10,000 parts, so they grow for very large files.
        if self._pending_bytes >= _PART_BYTES << (len(self._parts) // 2000):
            self._send_part()

    def finish(self) -> None:
        with _errors("write", self._uri):
            if "UploadId" not in self._target:
                body = b"".join(self._pending)
                self._client.put_object(Body=body, **self._target, **self._checksum(body), **self._extra)
                return
            if self._pending_bytes:
                self._send_part()
            self._parts += [future.result() for future in self._in_flight]
            self._pool.shutdown()
            self._client.complete_multipart_upload(MultipartUpload={"Parts": self._parts}, **self._target)

    def abort(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        if "UploadId" in self._target:
            with suppress(ModelopsError), _errors("clean up", self._uri):
                self._client.abort_multipart_upload(**self._target)

    def _send_part(self) -> None:
        body, self._pending, self._pending_bytes = b"".join(self._pending), [], 0
        with _errors("write", self._uri):
            if "UploadId" not in self._target:
                algorithm = {"ChecksumAlgorithm": "CRC32"} if self._checksums else {}
                started = self._client.create_multipart_upload(**self._target, **algorithm, **self._extra)
                self._target["UploadId"] = started["UploadId"]
            if len(self._in_flight) == _PARTS_IN_FLIGHT:
                self._parts.append(self._in_flight.popleft().result())
        number = len(self._parts) + len(self._in_flight) + 1
        self._in_flight.append(self._pool.submit(self._upload_part, number, body))

    def _upload_part(self, number: int, body: bytes) -> dict[str, Any]:
        part = {"PartNumber": number, **self._checksum(body)}
        return {**part, "ETag": self._client.upload_part(Body=body, **part, **self._target)["ETag"]}

    def _checksum(self, body: bytes) -> dict[str, str]:
        if not self._checksums:
            return {}
        return {"ChecksumCRC32": base64.b64encode(zlib_ng.crc32(body).to_bytes(4, "big")).decode()}
