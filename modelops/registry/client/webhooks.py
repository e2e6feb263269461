"""MLflow's webhooks: installing ours, testing it, and saying what is wrong when the server will not deliver."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from modelops.base.errors import InputError, PermanentError, StoreError
from modelops.base.text import without_credentials
from modelops.registry.client.store import Store
from modelops.registry.client.versions import paged

EVENTS = ("model_version.created", "model_version_alias.created", "model_version_tag.set")
KEY_SETTING = "MLFLOW_WEBHOOK_SECRET_ENCRYPTION_KEY"
LOCAL_SETTINGS = {"MLFLOW_WEBHOOK_ALLOWED_SCHEMES": "http,https", "MLFLOW_WEBHOOK_ALLOW_PRIVATE_IPS": "true"}
NEEDS_SERVER = "start one with `modelops ui`, and export the MLFLOW_TRACKING_URI that it prints."

_ADMIN = "an admin's account. Without a webhook, `hooks serve` and `hooks reconcile` still find new versions"
_DESCRIPTION = "Sends registry events to `modelops hooks serve`."
_SETTINGS_HINT = (
    "for a plain http or private address, restart the MLflow server with "
    f"{' and '.join(f'{name}={value}' for name, value in LOCAL_SETTINGS.items())}, and with a Fernet key that you "
    f"keep in {KEY_SETTING}. `modelops ui` starts a local server that has all three."
)
_KEY_HINT = (
    f"MLflow fails like this when it cannot decrypt a stored secret: restart the server with the {KEY_SETTING} that "
    "it had when the webhook was made. If that is lost, empty the tables webhook_events and webhooks in its database."
)


@dataclass(frozen=True)
class Webhook:
    id: str
    name: str
    url: str
    """The webhook's URL, without credentials."""
    events: tuple[str, ...]
    is_active: bool
    is_ours: bool

    @classmethod
    def of(cls, found: Any) -> "Webhook":
        events = tuple(f"{event.entity.value}.{event.action.value}" for event in found.events)
        is_ours = found.description == _DESCRIPTION or found.name == "modelops"
        return cls(
            found.webhook_id, found.name, without_credentials(found.url), events, found.status.is_active(), is_ours
        )


def list_webhooks(store: Store) -> list[Webhook]:
    with _explained(), store.client("list the webhooks", _ADMIN) as client:
        return [Webhook.of(found) for found in paged(lambda token: client.list_webhooks(page_token=token))]


def save_webhook(store: Store, name: str, url: str, secret: str) -> tuple[Webhook, bool]:
    """Create the webhook, or update the one of that name. Also returns whether it is new."""
    if not store.is_server:
        raise InputError(f"{store!r} is not an MLflow server, and only a server sends webhooks.", NEEDS_SERVER)
    existing = next((webhook for webhook in list_webhooks(store) if webhook.name == name), None)
    settings: dict[str, Any] = {"url": url, "events": list(EVENTS), "secret": secret, "status": "ACTIVE"}
    with _explained(), store.client("save the webhook", _ADMIN) as client:
        if existing is None:
            return Webhook.of(client.create_webhook(name, description=_DESCRIPTION, **settings)), True
        return Webhook.of(client.update_webhook(existing.id, description=_DESCRIPTION, **settings)), False


def require_delivery(store: Store, webhook: Webhook) -> None:
    """Have the server send its test event, and raise unless the receiver accepts it."""
    with _explained(), store.client("test the webhook", _ADMIN) as client:
        result = client.test_webhook(webhook.id)
    if result.success:
        return
    heading = f"the webhook '{webhook.name}' is installed, but its test event to {webhook.url}"
    if result.response_status:
        hints = {
            401: "give `hooks serve` and `hooks install` the same MODELOPS_WEBHOOK_SECRET, and compare the clocks.",
            404: "the receiver's path is /webhook; install it again with the right --url.",
        }
        hint = hints.get(result.response_status, "see the receiver's log.")
        raise StoreError(f"{heading} was answered with {result.response_status}.", hint)
    reason = without_credentials(result.error_message or "")
    if _is_refusal(reason):
        raise PermanentError(f"{heading} was not sent: {reason[:400]}.", _SETTINGS_HINT)
    cause = "the connection was refused" if "Connection refused" in reason else reason[:400]
    raise StoreError(
        f"{heading} did not arrive: {cause}.",
        "start `modelops hooks serve` where the MLflow server can reach it at that URL.",
    )


def _is_refusal(reason: str) -> bool:
    return any(words in reason.lower() for words in ("url scheme", "public ip", "non-public", "private"))


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        code = getattr(error.__cause__, "error_code", None)
        if code == "INVALID_PARAMETER_VALUE":
            raise InputError(error.message, _SETTINGS_HINT if _is_refusal(error.message) else None) from error
        if "INTERNAL_ERROR" in error.message or "500 error" in error.message:
            raise StoreError(error.message, _KEY_HINT) from error
        raise
