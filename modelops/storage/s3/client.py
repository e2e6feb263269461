"""The S3 client, as boto3's settings and MLflow's describe it."""

import functools
import json
import os
import random
from typing import Any

import boto3
import botocore.session
from boto3.s3.transfer import S3Transfer
from botocore.config import Config
from botocore.exceptions import BotoCoreError, CredentialRetrievalError

from modelops.base.errors import PermanentError
from modelops.base.text import some, without_credentials

SETTINGS_HINT = "check the AWS credentials and MLFLOW_S3_ENDPOINT_URL."
_EXTRA_ARGS = "MLFLOW_S3_UPLOAD_EXTRA_ARGS"
_PREFIXES = ("AWS_", "MLFLOW_S3_", "MLFLOW_BOTO_", "MLFLOW_EXPERIMENTAL_S3_", "MODELOPS_S3_")
_FOR_ANY_REQUEST = ("ExpectedBucketOwner", "RequestPayer", "SSECustomer")
_THROTTLED_ATTEMPTS = 8


def s3_client() -> Any:
    """Return the S3 client for this process and the current settings.

    A forked child gets its own, since it must not share its parent's connections.
    """
    settings = tuple(sorted(item for item in os.environ.items() if item[0].startswith(_PREFIXES)))
    try:
        return _client_for(os.getpid(), settings)
    except CredentialRetrievalError:
        raise  # the service that gives credentials may be back soon
    except (ValueError, BotoCoreError) as error:
        reason = without_credentials(str(error)).rstrip(".")
        raise PermanentError(f"cannot use S3: {reason}.", SETTINGS_HINT) from error


def upload_arguments() -> dict[str, Any]:
    """What MLflow's settings add to the request that starts an upload."""
    try:
        extra = json.loads(os.environ.get(_EXTRA_ARGS) or "{}")
    except ValueError as error:
        raise PermanentError(f"{_EXTRA_ARGS} is not JSON ({error}).", "correct it, or unset it.") from None
    if not isinstance(extra, dict):
        raise PermanentError(f"{_EXTRA_ARGS} is not a JSON object.", 'write it as {"NAME": "VALUE"}.')
    if unknown := [name for name in extra if name not in S3Transfer.ALLOWED_UPLOAD_ARGS]:
        raise PermanentError(f"{_EXTRA_ARGS} has {some(unknown)}, which boto3 does not take.", "correct or remove it.")
    owner = os.environ.get("MLFLOW_S3_EXPECTED_BUCKET_OWNER")
    return ({"ExpectedBucketOwner": owner} if owner else {}) | extra


def request_arguments() -> dict[str, Any]:
    """The part of `upload_arguments` that reads, listings and parts need too."""
    return {name: value for name, value in upload_arguments().items() if name.startswith(_FOR_ANY_REQUEST)}


def taken_by(method: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Filter `arguments` down to those that the client's `method` accepts."""
    meta = s3_client().meta
    shape = meta.service_model.operation_model(meta.method_to_api_mapping[method]).input_shape
    return {name: value for name, value in arguments.items() if name in shape.members}


@functools.lru_cache(maxsize=4)
def _client_for(process: int, settings: tuple[tuple[str, str], ...]) -> Any:
    session = botocore.session.get_session()
    has_own_attempts = session.get_config_variable("max_attempts") is not None
    signature = os.environ.get("MLFLOW_EXPERIMENTAL_S3_SIGNATURE_VERSION") or None
    style = os.environ.get("MLFLOW_BOTO_CLIENT_ADDRESSING_STYLE")
    if not (timeout := os.environ.get("MODELOPS_S3_TIMEOUT") or "30").strip().isdecimal() or not int(timeout):
        raise PermanentError(f"MODELOPS_S3_TIMEOUT is '{timeout}'.", "set it to a whole number of seconds, such as 30.")
    config = Config(
        connect_timeout=3,
        read_timeout=int(timeout),
        retries=None if has_own_attempts else {"total_max_attempts": 3},
        max_pool_connections=32,
        signature_version=botocore.UNSIGNED if str(signature).lower() == "unsigned" else signature,
        # Each upload carries a CRC that the server checks, so hashing it again for the signature adds nothing.
        s3={"payload_signing_enabled": False} | ({"addressing_style": style} if style else {}),
    )
    client = boto3.Session(botocore_session=session).client(
        "s3",
        endpoint_url=os.environ.get("MLFLOW_S3_ENDPOINT_URL") or None,
        verify=False if os.environ.get("MLFLOW_S3_IGNORE_TLS", "").lower() in ("true", "1") else None,
        config=config,
    )
    if not has_own_attempts:
        client.meta.events.register_first("needs-retry.s3", _wait_if_throttled)
    return client


def _wait_if_throttled(response: Any, attempts: int, **_: object) -> float | None:
    """Return how long to wait before retrying a throttled request, or None.

    Only throttling is retried for up to half a minute, since more attempts for every failure would make a dead server
    slow to report.
    """
    is_throttled = response is not None and response[0].status_code in (429, 503)
    return random.uniform(0.5, 1) * 2.0 ** (attempts - 3) if is_throttled and attempts < _THROTTLED_ATTEMPTS else None
