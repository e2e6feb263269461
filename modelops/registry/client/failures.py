"""Translating MLflow's failures into modelops errors, which say whether a retry can help and what is missing."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from modelops.base.errors import InputError, ModelopsError, PermanentError, StoreError
from modelops.base.text import without_credentials

_STATUS_OF_CODE = {
    "UNAUTHENTICATED": 401,
    "CUSTOMER_UNAUTHORIZED": 401,
    "PERMISSION_DENIED": 403,
    "ENDPOINT_NOT_FOUND": 404,
    "NOT_IMPLEMENTED": 501,
}
# For a reply that is not its own JSON, and for a failed download, MLflow keeps the status only in its message.
_STATUS_IN_TEXT = re.compile(r"failed with error code ([0-9]{3}) !=|\b(4[0-9]{2}) Client Error: ")
_PASSING_STATUSES = (408, 409, 423, 425, 429, 499)
_PROXIED_EXPERIMENT = re.compile(r"mlflow-artifacts(?::/+|/artifacts/)(?:workspaces/[^/]+/)?([0-9]+)\b")
CREDENTIALS_HINT = "set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN."
# These come with a code that MLflow also gives to an outage or a lost race, so only their words tell them apart.
_LASTING_CAUSES = {
    "CERTIFICATE_VERIFY_FAILED|suitable TLS CA certificate": (
        "set MLFLOW_TRACKING_SERVER_CERT_PATH to the certificate of the authority that signed the server's."
    ),
    "ALERT_CERTIFICATE_REQUIRED|ALERT_UNKNOWN_CA|find the TLS certificate file": (
        "set MLFLOW_TRACKING_CLIENT_CERT_PATH to a file with your certificate and its key."
    ),
    "readonly database|permission denied for (table|schema)|password authentication failed": (
        "use an account that may read and write the database."
    ),
    "out-of-date database schema": "back the database up, and run `mlflow db upgrade` on it.",
    "value too long for type|Data too long for column": "the store's database has no room for so long a text.",
    "not in a valid JSON format": "check that the URI is an MLflow server's, and not that of a login page.",
}


class NotFoundError(InputError):
    """MLflow has no such model, version, alias or run."""


class AlreadyExistsError(StoreError):
    """MLflow already has something of that name."""


class DeniedError(PermanentError):
    """The server answered 403. With authentication, that is also its answer about many things that do not exist."""


class NoEndpointError(PermanentError):
    """The server does not have this part of MLflow's API."""


def explain(error: Exception, action: str, store: str, user: str | None, right: str | None) -> ModelopsError:
    """Our error for one that MLflow raised, or let through from SQLAlchemy, requests or the system.

    `right` is the permission that `action` needs on a server with authentication, such as "EDIT on the model jasper".
    """
    code, text = getattr(error, "error_code", None), " ".join(str(error).partition("\n[SQL")[0].split())
    reason = without_credentials(re.sub(r"(?i)Response (body|text): '?<(!doctype|html).*", "", text))[:400].rstrip(". ")
    status, heading = _status(error, code, text), f"cannot {action} in {store}"
    if code == "RESOURCE_DOES_NOT_EXIST":
        return NotFoundError(f"cannot {action}: {reason}.")
    if code == "RESOURCE_ALREADY_EXISTS":
        return AlreadyExistsError(f"{heading}: {reason}.")
    if "disk is full" in reason or "No space left" in reason:
        return StoreError(f"cannot {action}: the disk is full (no space left).", "free some space.")
    if status == 401:
        cause = f"did not accept the credentials of '{user}'" if user else "wants valid credentials"
        return PermanentError(f"{heading}: the server {cause} (401).", CREDENTIALS_HINT)
    if status == 403:
        whom = f" to '{user}'" if user else ""
        return DeniedError(f"{heading}: permission was denied{whom} (403).", _right_hint(right, f"{action} {text}"))
    if status in (405, 501) or (status == 404 and "API request to endpoint" in text) or code == "ENDPOINT_NOT_FOUND":
        return NoEndpointError(
            f"{heading}: the server does not have that part of MLflow's API ({status}).",
            "check the URI. modelops needs an MLflow 3 server, and 3.3 or later for webhooks.",
        )
    for words, hint in _LASTING_CAUSES.items():
        if re.search(words, text):
            return PermanentError(f"{heading}: {reason}.", hint)
    if isinstance(error, ImportError):
        return PermanentError(f"{heading}: {reason}.", "install the driver or plug-in that this store needs.")
    if code in ("INVALID_PARAMETER_VALUE", "FEATURE_DISABLED") or (
        status // 100 == 4 and status not in _PASSING_STATUSES
    ):
        return PermanentError(f"{heading}: {reason}.")
    hint = "if the cause has passed, run it again: finished work is not repeated."
    return StoreError(f"{heading}: {reason}.", hint)


def _status(error: Exception, code: str | None, text: str) -> int:
    """The HTTP status of the refusal, or 0. MLflow's BAD_REQUEST is no refusal: a lost race gets it too."""
    if status := _STATUS_OF_CODE.get(code or "") or getattr(getattr(error, "response", None), "status_code", None):
        return int(status)
    found = _STATUS_IN_TEXT.search(text)
    return int(found[1] or found[2]) if found else 0


def _right_hint(right: str | None, text: str) -> str:
    if right:
        return f"this needs {right}."
    if found := _PROXIED_EXPERIMENT.search(text):
        return f"these files belong to experiment {found[1]}: READ on it reads them, EDIT writes and MANAGE deletes."
    return "ask the server's admin for that right; docs/reference/stores.md lists what each command needs."


@contextmanager
def only_denial() -> Iterator[None]:
    """Wrap a deliberately invalid write, such as a tag without a key, to learn whether the user may write.

    MLflow's server checks rights before arguments, so nothing changes either way. Only a denial or an outage is raised.
    """
    try:
        yield
    except ModelopsError as error:
        if error.retryable or isinstance(error, DeniedError):
            raise
