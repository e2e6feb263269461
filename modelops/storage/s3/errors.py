"""Turning S3's failures into ours: which are permanent, and which right a refused request needed."""

from collections.abc import Iterator
from contextlib import contextmanager

import urllib3
from botocore import exceptions

from modelops.base.errors import InputError, MissingError, ModelopsError, PermanentError, StoreError
from modelops.base.text import ended, without_credentials
from modelops.storage.s3.client import SETTINGS_HINT

_RIGHTS = {
    "HeadObject": "s3:GetObject",
    "ListObjectsV2": "s3:ListBucket",
    "CreateMultipartUpload": "s3:PutObject",
    "UploadPart": "s3:PutObject",
    "CompleteMultipartUpload": "s3:PutObject",
    "DeleteObjects": "s3:DeleteObject",
    "ListMultipartUploads": "s3:ListBucketMultipartUploads",
}
_TRANSIENT_STATUSES = (408, 409, 429)
# S3 gives these a status below 500, though the same request can succeed later.
_TRANSIENT_CODES = (
    "BadDigest",
    "IncompleteBody",
    "InvalidPart",
    "KMS.ThrottlingException",
    "NoSuchUpload",
    "RequestTimeout",
    "Throttling",
    "ThrottlingException",
    "XAmzContentChecksumMismatch",
)
_TRANSIENT_FAILURES = (
    exceptions.ConnectionError,
    exceptions.CredentialRetrievalError,
    exceptions.FlexibleChecksumError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.MetadataRetrievalError,
    urllib3.exceptions.HTTPError,
)


class DeniedError(PermanentError):
    """S3 answered that these credentials lack a right."""


@contextmanager
def s3_errors(action: str, uri: str) -> Iterator[None]:
    """Translate boto3's errors in the block into modelops errors about trying to `action` (such as "read") `uri`."""
    try:
        yield
    except exceptions.ClientError as error:
        fault, status = (
            error.response.get("Error", {}),
            error.response.get("ResponseMetadata", {}).get("HTTPStatusCode"),
        )
        raise refusal(action, uri, error.operation_name, status or 500, fault) from error
    except (exceptions.BotoCoreError, urllib3.exceptions.HTTPError) as error:
        reason = ended(without_credentials(" ".join(str(error).split())))
        if "CERTIFICATE_VERIFY_FAILED" in reason:
            raise PermanentError(f"cannot {action} {uri}: {reason}", "name its authority in AWS_CA_BUNDLE.") from error
        kind = StoreError if isinstance(error, _TRANSIENT_FAILURES) else PermanentError
        raise kind(f"cannot {action} {uri}: {reason}", SETTINGS_HINT) from error


def refusal(action: str, uri: str, operation: str, status: int, fault: dict[str, str]) -> ModelopsError:
    """Translate S3's error `fault`, which has a `Code` and a `Message`, into a modelops error."""
    code = fault.get("Code")
    answer = f"cannot {action} {uri}: S3 answered {code} ({str(fault.get('Message')).rstrip('.')})."
    if code in ("404", "NoSuchKey", "NoSuchBucket") and action == "read":
        # A missing bucket does not prove that the file is gone, since the endpoint may be the wrong one.
        kind = InputError if code == "NoSuchBucket" else MissingError
        return kind(f"{uri} does not exist.", "check the bucket and the key.")
    if code in ("412", "PreconditionFailed"):
        return StoreError(f"{uri} was replaced while it was being read.", "run it again.")
    if code in ("XMinioStorageFull", "QuotaExceeded", "507"):
        return StoreError(f"cannot {action} {uri}: the storage is full (no space left).")
    if code in ("AccessDenied", "403"):
        right = _RIGHTS.get(operation, f"s3:{operation}")
        return DeniedError(f"{answer} That needs the right {right}.", "have it granted, or use other AWS credentials.")
    if code in _TRANSIENT_CODES or status in _TRANSIENT_STATUSES or (status != 501 and not 300 <= status < 500):
        return StoreError(answer, "run it again later.")
    return PermanentError(answer, "check that the bucket exists." if code == "NoSuchBucket" else SETTINGS_HINT)
