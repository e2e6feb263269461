"""Proof that a delivery comes from the MLflow server, and is recent."""

import base64
import hmac
import os
import re
from collections.abc import Mapping, Sequence

from modelops.base.errors import InputError
from registry_hooks.limits import WINDOW_SECONDS

SECRET_SETTING = "MODELOPS_WEBHOOK_SECRET"
DELIVERY_ID, TIMESTAMP, SIGNATURE = "x-mlflow-delivery-id", "x-mlflow-timestamp", "x-mlflow-signature"


def read_secrets() -> list[str]:
    """The current secret, and then the previous one if it is still accepted."""
    current, previous = (os.environ.get(name, "") for name in (SECRET_SETTING, f"{SECRET_SETTING}_PREVIOUS"))
    if not current.strip():
        raise InputError(
            f"{SECRET_SETTING} is not set, and without a secret anyone could send events.",
            "give `hooks serve` and `hooks install` the same random text, such as from `openssl rand -hex 32`.",
        )
    return [current, previous] if previous.strip() else [current]


def sign(secret: str, delivery_id: str, timestamp: str, body: bytes) -> str:
    digest = hmac.digest(os.fsencode(secret), f"{delivery_id}.{timestamp}.".encode() + body, "sha256")
    return f"v1,{base64.b64encode(digest).decode()}"


def signature_problem(headers: Mapping[str, str], body: bytes, secrets: Sequence[str], now: float) -> str | None:
    """Why the delivery cannot be trusted, or None if it can. The names of `headers` are in lower case."""
    delivery_id, timestamp, given = (headers.get(name, "") for name in (DELIVERY_ID, TIMESTAMP, SIGNATURE))
    if not (delivery_id and given and re.fullmatch(r"[0-9]{1,12}", timestamp)):
        return "the delivery is not signed."
    expected = [sign(secret, delivery_id, timestamp, body) for secret in secrets]
    matches = [hmac.compare_digest(given.encode(), signature.encode()) for signature in expected]
    if not any(matches):
        return "the signature is wrong."
    if abs(now - int(timestamp)) > WINDOW_SECONDS:
        return f"the timestamp is more than {WINDOW_SECONDS} s from the receiver's clock."
    return None
