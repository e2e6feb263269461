"""`modelops doctor`: try the store, its artifacts, S3 and the webhook, and say how to mend each."""

import os
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from modelops.core.errors import ModelopsError, StoreError
from modelops.core.text import counted, some, without_credentials
from modelops.pipeline.plugins import catalogue
from modelops.registry.artifacts import artifact_location
from modelops.registry.own_places import OWN_EXPERIMENT_HINT, borrowed_location, future_location
from modelops.registry.store import Store
from modelops.registry.versions import model_names, search_versions
from modelops.registry.webhooks import EVENTS, NEEDS_SERVER, list_webhooks, require_delivery
from modelops.storage.transfer import upload_files

_INSTALL = "run `modelops hooks install --url URL`."
_S3_HINT = "check the AWS credentials, MLFLOW_S3_ENDPOINT_URL, and that the bucket exists."


@dataclass(frozen=True)
class Diagnosis:
    name: str
    outcome: Literal["passed", "failed", "warning", "not run"]
    detail: str
    hint: str | None = None


@dataclass(frozen=True)
class Health:
    ok: bool
    checks: Sequence[Diagnosis]


def doctor(*, tracking_uri: str | None = None) -> Health:
    """Nothing is created, apart from one small file among the artifacts, which is deleted again."""
    store = Store.at(tracking_uri)
    if store.exists or tracking_uri or os.environ.get("MLFLOW_TRACKING_URI"):
        first = _diagnose("store", _store, store)
    else:
        first = Diagnosis("store", "not run", f"there is none at {store!r} yet.", "`modelops import` creates it.")
    checks = [first]
    for name, check in (("artifacts", _artifacts), ("s3", _s3), ("webhook", _webhook)):
        is_possible = first.outcome == "passed"
        checks.append(
            _diagnose(name, check, store) if is_possible else Diagnosis(name, "not run", "it needs the store.")
        )
    checks.append(_plugins())
    return Health(all(check.outcome != "failed" for check in checks), checks)


def _diagnose(name: str, check: Callable[[Store], Diagnosis], store: Store) -> Diagnosis:
    try:
        return check(store)
    except ModelopsError as error:
        return Diagnosis(name, "failed", without_credentials(error.message), error.hint)


def _store(store: Store) -> Diagnosis:
    return Diagnosis("store", "passed", f"{store!r} has {counted(len(model_names(store)), 'model')}.")


def _artifacts(store: Store) -> Diagnosis:
    if borrowed := borrowed_location(store):
        hint = f"keep that folder, since the versions' files are there. To stop adding to it, {OWN_EXPERIMENT_HINT}"
        return Diagnosis("artifacts", "warning", borrowed, hint)
    root = future_location(store)
    if root is None:
        return Diagnosis("artifacts", "not run", "MLflow chooses their place when the first run starts.")
    folder, content = f"{root.rstrip('/')}/doctor-{uuid.uuid4().hex}", os.urandom(64)
    try:
        upload_files({"probe": content}, artifact_location(store, folder))
        try:
            if artifact_location(store, folder).child("probe").read_bytes(len(content)) != content:
                raise StoreError(f"a file in {root} came back changed.")
        finally:
            artifact_location(store, folder).remove()
    except ModelopsError as error:
        hint = f"this process must be able to write, read and delete in {without_credentials(root)}"
        raise StoreError(error.message, f"{hint}; {_how_to_reach(root)}") from error
    return Diagnosis("artifacts", "passed", f"wrote, read and deleted a file in {without_credentials(root)}.")


def _how_to_reach(root: str) -> str:
    if root.startswith("s3://"):
        return _S3_HINT
    if root.startswith("mlflow-artifacts:"):
        return "that is a server's proxy, so use the server's URI, and check its --artifacts-destination."
    return "check its permissions and free space, or set MLFLOW_EXPERIMENT_NAME to an experiment with another location."


def _s3(store: Store) -> Diagnosis:
    places = [future_location(store) or "", *(version.source for version in search_versions(store))]
    buckets = sorted({place.split("/")[2] for place in places if place.startswith("s3://")})
    endpoint = without_credentials(os.environ.get("MLFLOW_S3_ENDPOINT_URL", ""))
    if not buckets and not endpoint:
        return Diagnosis("s3", "not run", "the store does not use it.")
    from modelops.storage.s3 import require_answer

    try:
        for bucket in list[str | None](buckets) or [None]:
            require_answer(bucket)
    except StoreError as error:
        unused = "" if buckets else f" The store does not use {endpoint} so far."
        return Diagnosis("s3", "failed" if buckets else "warning", error.message + unused, _S3_HINT)
    return Diagnosis("s3", "passed", f"reached {some(f's3://{bucket}' for bucket in buckets) or endpoint}.")


def _webhook(store: Store) -> Diagnosis:
    if not store.is_server:
        return Diagnosis("webhook", "not run", "only a server sends webhooks.", NEEDS_SERVER)
    webhooks = [webhook for webhook in list_webhooks(store) if webhook.is_ours]
    if not webhooks:
        return Diagnosis("webhook", "not run", "none is installed.", f"for automatic transforms, {_INSTALL}")
    for webhook in webhooks:
        if not webhook.is_active:
            raise StoreError(f"the webhook '{webhook.name}' is disabled.", _INSTALL)
        if missing := [event for event in EVENTS if event not in webhook.events]:
            raise StoreError(f"the webhook '{webhook.name}' does not send {some(missing)}.", _INSTALL)
        require_delivery(store, webhook)
    return Diagnosis("webhook", "passed", f"{some(webhook.url for webhook in webhooks)} accepted a test event.")


def _plugins() -> Diagnosis:
    if problems := catalogue().problems:
        return Diagnosis("plug-ins", "warning", " ".join(problems), "mend or uninstall that package.")
    return Diagnosis("plug-ins", "passed", f"{counted(len(catalogue().steps), 'step')} loaded.")
