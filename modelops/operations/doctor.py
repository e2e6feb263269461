"""`modelops doctor`: test the store, its artifacts, S3 and the webhook, and say how to fix each problem."""

import os
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from modelops.base.arguments import checked_arguments
from modelops.base.errors import ModelopsError, PermanentError, StoreError
from modelops.base.text import counted, some, without_credentials
from modelops.jobs.plugins.installed import catalogue
from modelops.registry.artifacts.locate import artifact_location
from modelops.registry.artifacts.own_places import OWN_EXPERIMENT_HINT, borrowed_location, future_location
from modelops.registry.client.failures import DeniedError, NoEndpointError
from modelops.registry.client.store import Store
from modelops.registry.client.versions import model_names, search_versions
from modelops.registry.client.webhooks import EVENTS, NEEDS_SERVER, list_webhooks, require_delivery
from modelops.registry.publish.destination import require_logged_models
from modelops.storage.transfer import upload_files

_INSTALL = "run `modelops hooks install --url URL`."
_S3_HINT = "check the AWS credentials, MLFLOW_S3_ENDPOINT_URL, and that the bucket exists."


@dataclass(frozen=True)
class Diagnosis:
    """The outcome of one of `doctor`'s checks, with a hint at what to do about it."""

    name: str
    outcome: Literal["passed", "failed", "warning", "not run"]
    detail: str
    hint: str | None = None


@dataclass(frozen=True)
class Health:
    """The result of `doctor`: the outcome of each check. `ok` is true if none of them failed."""

    ok: bool
    checks: Sequence[Diagnosis]


@checked_arguments
def doctor(*, tracking_uri: str | None = None) -> Health:
    """Check the MLflow store, its experiment and artifact storage, S3, the webhook and the installed plug-ins.

    A failed check is reported in the result, not raised. Nothing is created except one small test file among the
    artifacts, which is deleted again.

    Args:
        tracking_uri: The MLflow store. By default, `MLFLOW_TRACKING_URI` or else `./mlflow.db`.

    Raises:
        InputError: `tracking_uri` is neither text nor None.
    """
    store = Store.at(tracking_uri)
    if store.exists or tracking_uri or os.environ.get("MLFLOW_TRACKING_URI"):
        first = _diagnose("store", _store, store)
    else:
        first = Diagnosis("store", "not run", f"there is none at {store!r} yet.", "`modelops import` creates it.")
    lacking = None if first.outcome == "passed" else "the store"

    def run(name: str, check: Callable[[Store], Diagnosis], lacking: str | None) -> Diagnosis:
        return Diagnosis(name, "not run", f"it needs {lacking}.") if lacking else _diagnose(name, check, store)

    experiment = run("experiment", _experiment, lacking)
    lacking_for_files = lacking or ("the experiment" if experiment.outcome == "failed" else None)
    files = [run("artifacts", _artifacts, lacking_for_files), run("s3", _s3, lacking_for_files)]
    checks = [first, *files, run("webhook", _webhook, lacking), _plugins(), experiment]
    return Health(all(check.outcome != "failed" for check in checks), checks)


def _diagnose(name: str, check: Callable[[Store], Diagnosis], store: Store) -> Diagnosis:
    try:
        return check(store)
    except ModelopsError as error:
        return Diagnosis(name, "failed", without_credentials(error.message), error.hint)


def _store(store: Store) -> Diagnosis:
    models = counted(len(model_names(store)), "model")
    require_logged_models(store)
    return Diagnosis("store", "passed", f"{store!r} has {models}{' that you may read' * store.is_server}.")


def _experiment(store: Store) -> Diagnosis:
    found = store.experiments.find()
    detail = found.remark or f"runs go to '{found.name}'."
    if found.id is None:
        return Diagnosis("experiment", "not run", f"{detail} It does not exist yet, and the first job creates it.")
    return Diagnosis("experiment", "passed", detail)


def _artifacts(store: Store) -> Diagnosis:
    if borrowed := borrowed_location(store):
        hint = f"keep that folder, since the versions' files are there. To stop adding to it, {OWN_EXPERIMENT_HINT}"
        return Diagnosis("artifacts", "warning", borrowed, hint)
    root = future_location(store)
    if root is None:
        return Diagnosis("artifacts", "not run", "MLflow chooses their place when the first run starts.")
    try:
        return _probe(store, root)
    except ModelopsError as error:
        is_proxy_refusal = isinstance(error, PermanentError) and root.startswith("mlflow-artifacts:")
        if is_proxy_refusal and store.experiments.find().id is None:
            detail = "the server takes your files only inside an experiment, and yours does not exist yet."
            return Diagnosis("artifacts", "not run", detail)
        hint = f"this process must be able to write, read and delete in {without_credentials(root)}"
        raise StoreError(error.message, f"{hint}; {_how_to_reach(root)}") from error


def _probe(store: Store, root: str) -> Diagnosis:
    folder, content = artifact_location(store, f"{root.rstrip('/')}/doctor-{uuid.uuid4().hex}"), os.urandom(64)
    upload_files({"probe": content}, folder)
    try:
        if folder.child("probe").read_bytes(len(content)) != content:
            raise StoreError(f"a file in {without_credentials(root)} came back changed.")
    except ModelopsError:
        with suppress(ModelopsError):
            folder.remove()
        raise
    try:
        folder.remove()
    except PermanentError as error:
        detail = f"wrote and read a file, but may not delete it, so a failed job's files will stay too: {error.message}"
        return Diagnosis("artifacts", "warning", detail, error.hint)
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
    from modelops.storage.s3.location import require_answer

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
    try:
        webhooks = [webhook for webhook in list_webhooks(store) if webhook.is_ours]
    except DeniedError:
        return Diagnosis("webhook", "not run", "only an admin may see webhooks.", "ask one to run `modelops doctor`.")
    except NoEndpointError:
        hint = "they came with MLflow 3.3. Without them, `hooks serve` and `hooks reconcile` still find new versions."
        return Diagnosis("webhook", "not run", "this server has no webhooks.", hint)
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
