"""Objects on S3. Reading, writing, listing and deleting need the same four rights as MLflow's own client."""

import base64
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from typing import Any

import urllib3
from botocore.exceptions import ClientError, HTTPClientError, IncompleteReadError
from zlib_ng import zlib_ng

from modelops.base.errors import InputError, MissingError, PermanentError, StoreError
from modelops.base.text import without_credentials
from modelops.storage.location import Location, safe_path
from modelops.storage.parts import PartUpload
from modelops.storage.ranged import RangedFile
from modelops.storage.s3.client import SETTINGS_HINT, request_arguments, s3_client, taken_by, upload_arguments
from modelops.storage.s3.errors import DeniedError, refusal, s3_errors
from modelops.tensors.streams import Sink

_BROKEN_REPLY = (HTTPClientError, IncompleteReadError, urllib3.exceptions.HTTPError)


def require_answer(bucket: str | None) -> None:
    """Raise unless `bucket`, or the endpoint if it is None, can be reached and recognises the credentials."""
    # A role limited to a prefix is denied both requests, but a denial still proves that S3 answers and knows the role.
    with suppress(DeniedError), s3_errors("reach", f"the bucket {bucket}" if bucket else "the S3 endpoint"):
        _call("list_objects_v2", Bucket=bucket, MaxKeys=1) if bucket else _call("list_buckets")


def _call(method: str, **arguments: Any) -> Any:
    given = taken_by(method, request_arguments()) | arguments
    return getattr(s3_client(), method)(**{name: value for name, value in given.items() if value is not None})


def _pages(method: str, **arguments: Any) -> Iterator[Any]:
    yield from s3_client().get_paginator(method).paginate(**taken_by(method, request_arguments()), **arguments)


class S3Location(Location):
    def __init__(self, uri: str) -> None:
        self._bucket, _, key = uri.removeprefix("s3://").partition("/")
        if not self._bucket or "@" in self._bucket or ":" in self._bucket:
            raise InputError(f"{without_credentials(uri)} does not start with a plain bucket name.", SETTINGS_HINT)
        self._key = key.rstrip("/")
        self._prefix = f"{self._key}/" if self._key else ""
        self.uri = f"s3://{self._bucket}/{self._key}"

    def child(self, path: str) -> "S3Location":
        return S3Location(f"s3://{self._bucket}/{self._prefix}{safe_path(path)}")

    def files(self) -> dict[str, int] | None:
        # The listing comes first, since a role that may list only below a folder is denied a HEAD of that folder.
        try:
            objects = self._objects("read")
        except DeniedError as denied:
            if not self._key:
                raise
            try:
                self._head()
            except MissingError:
                raise denied from None  # it may well be a folder, so do not report it as missing
            except DeniedError as error:
                raise DeniedError(f"{error.message} A folder needs s3:ListBucket too.", error.hint) from denied
            return None
        if found := {key.removeprefix(self._prefix): size for key, size in objects if not key.endswith("/")}:
            return found
        if not self._key:
            raise self._missing()
        self._head()
        return None

    def open(self) -> RangedFile:
        head, target = self._head()
        version = head.get("VersionId") if head.get("VersionId") != "null" else None

        def fetch(start: int, stop: int, retries: int = 2) -> bytes:
            with s3_errors("read", self.uri):
                body = _call("get_object", Range=f"bytes={start}-{stop - 1}", IfMatch=head["ETag"], **target)["Body"]
                try:
                    content: bytes = body.read()
                except _BROKEN_REPLY:
                    # boto3 retries a request, but not a reply that breaks off.
                    if not retries:
                        raise
                    return fetch(start, stop, retries - 1)
            if len(content) != stop - start:
                raise StoreError(f"{self.uri} gave {len(content):,} bytes where {stop - start:,} were asked for.")
            return content

        identity = f"s3-version:{version}" if version else f"etag:{head['ETag']}"
        return RangedFile(self.uri, head["ContentLength"], identity, fetch)

    def create(self, size: int = 0) -> AbstractContextManager[Sink]:
        with s3_errors("write", self.uri):
            return _Upload(self.uri, {"Bucket": self._bucket, "Key": self._key}, size).sink()

    def abort_uploads(self) -> None:
        for upload in self._uploads():
            _abort(self.uri, upload)

    def upload_sizes(self) -> list[int]:
        return [self._size_of(upload) for upload in self._uploads()]

    def _size_of(self, upload: dict[str, Any]) -> int:
        # Listing parts is a right of its own, and an upload can be cancelled without it.
        with suppress(DeniedError), s3_errors("list the uploads of", self.uri):
            return sum(part["Size"] for page in _pages("list_parts", **upload) for part in page.get("Parts", ()))
        return 0

    def _uploads(self) -> list[dict[str, Any]]:
        """The arguments that name each unfinished upload below this folder."""
        try:
            with s3_errors("clean up", self.uri):
                # Asked for a prefix, MinIO lists only the uploads of that exact key.
                pages = _pages("list_multipart_uploads", Bucket=self._bucket)
                uploads = [item for page in pages for item in page.get("Uploads", ())]
        except DeniedError:
            return []  # that right covers the whole bucket, so few roles have it; a lifecycle rule does the same job
        own = (upload for upload in uploads if upload["Key"].startswith(self._prefix))
        return [{"Bucket": self._bucket, "Key": upload["Key"], "UploadId": upload["UploadId"]} for upload in own]

    def remove(self) -> None:
        with suppress(PermanentError):  # the objects can be deleted without the rights that this needs
            self.abort_uploads()
        keys = [{"Key": key} for key, _ in self._objects("clean up")]
        faults = []
        with s3_errors("delete", self.uri):
            for start in range(0, len(keys), 1000):
                reply = _call("delete_objects", Bucket=self._bucket, Delete={"Objects": keys[start : start + 1000]})
                faults += [fault for fault in reply.get("Errors", ()) if fault.get("Code") != "NoSuchKey"]
        if faults:
            what = f"{len(faults):,} of the {len(keys):,} files in {self.uri}"
            raise refusal("delete", what, "DeleteObjects", 500, faults[0])

    def _head(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the object's HEAD response, and the request arguments with which it can be read."""
        target: dict[str, Any] = {"Bucket": self._bucket, "Key": self._key}
        try:
            with s3_errors("read", self.uri):
                try:
                    return _call("head_object", **target), target
                except ClientError as error:
                    keys = [name for name in request_arguments() if name.startswith("SSECustomer")]
                    if not keys or error.response["Error"]["Code"] != "400":
                        raise
                    # S3 refuses a customer's key for an object that was stored without one.
                    target |= dict.fromkeys(keys)
                    return _call("head_object", **target), target
        except DeniedError:
            if self._is_absent():
                raise self._missing() from None
            raise

    def _is_absent(self) -> bool:
        """Whether a listing shows that the object does not exist.

        A 403 reply to HEAD has no body, and can also mean a missing key or bad credentials, which a listing tells
        apart.
        """
        with suppress(DeniedError), s3_errors("read", self.uri):
            found = _call("list_objects_v2", Bucket=self._bucket, Prefix=self._key, MaxKeys=1).get("Contents", ())
            return self._key not in [item["Key"] for item in found]
        return False

    def _missing(self) -> MissingError:
        return MissingError(f"{self.uri} does not exist.", "check the bucket and the key.")

    def _objects(self, action: str) -> list[tuple[str, int]]:
        with s3_errors(action, self.uri):
            pages = _pages("list_objects_v2", Bucket=self._bucket, Prefix=self._prefix)
            return [(item["Key"], item["Size"]) for page in pages for item in page.get("Contents", ())]


def _abort(uri: str, upload: dict[str, str]) -> None:
    with s3_errors("clean up", uri), suppress(s3_client().exceptions.NoSuchUpload):
        _call("abort_multipart_upload", **upload)


class _Upload(PartUpload):
    def __init__(self, uri: str, target: dict[str, str], size: int) -> None:
        super().__init__(size)
        self._uri, self._target, self._extra = uri, target, upload_arguments()
        is_wanted = s3_client().meta.config.request_checksum_calculation != "when_required"
        self._algorithm = str(self._extra.pop("ChecksumAlgorithm", "CRC32" if is_wanted else "")).upper()

    def send_whole(self, body: bytes) -> None:
        self._send("put_object", Body=body, **taken_by("put_object", self._extra) | self._checksum(body))

    def begin(self) -> None:
        extra = taken_by("create_multipart_upload", self._extra)
        started = self._send("create_multipart_upload", ChecksumAlgorithm=self._algorithm or None, **extra)
        self._target["UploadId"] = started["UploadId"]

    def send_part(self, number: int, body: bytes) -> dict[str, Any]:
        checksum = self._checksum(body)
        known = self._send("upload_part", Body=body, PartNumber=number, **checksum) | checksum
        wanted = ("ETag", f"Checksum{self._algorithm}")
        return {"PartNumber": number, **{name: known[name] for name in wanted if name in known}}

    def complete(self) -> None:
        parts, kind = {"Parts": self.receipts}, self._extra.get("ChecksumType")
        self._send("complete_multipart_upload", MultipartUpload=parts, ChecksumType=kind)

    def cancel(self) -> None:
        _abort(self._uri, self._target)

    def _send(self, method: str, **arguments: Any) -> Any:
        with s3_errors("write", self._uri):
            return _call(method, **self._target, **arguments)

    def _checksum(self, body: bytes) -> dict[str, str]:
        if self._algorithm == "CRC32":  # several times as fast as boto3's own
            # Some stores keep a checksum only if the request also names its algorithm.
            crc = base64.b64encode(zlib_ng.crc32(body).to_bytes(4, "big")).decode()
            return {"ChecksumAlgorithm": "CRC32", "ChecksumCRC32": crc}
        return {"ChecksumAlgorithm": self._algorithm} if self._algorithm else {}
