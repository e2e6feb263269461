"""The model that a job writes to: finding out, before any data moves, that the registry would refuse it."""

import re
from contextlib import suppress
from typing import Any

from modelops.base.errors import InputError, PermanentError
from modelops.base.text import without_credentials
from modelops.registry.client.failures import (
    AlreadyExistsError,
    DeniedError,
    NoEndpointError,
    NotFoundError,
    only_denial,
)
from modelops.registry.client.servers import is_http, is_server
from modelops.registry.client.store import Store
from modelops.registry.client.versions import edit_on, require_searchable

_ANOTHER_NAME = "choose another name with --name, or with `destination` in a rule"
_NO_MODEL = f"m-{'0' * 32}"


def require_registrable(store: Store, name: str, *, is_known: bool = False) -> bool:
    """Raise unless this user can add a version to the model `name`. Returns whether that model exists.

    `is_known` says that the job has read a version of it, so it is a model, has that spelling and is not hidden.

    Raises:
        InputError: The name is a prompt's, the store takes it for another model's, or its versions cannot be searched.
        PermanentError: The model or the experiment is someone else's, or the server is too old.
    """
    if not store.exists:
        return False
    require_logged_models(store)
    try:
        exists, is_hidden = is_known or _exists(store, name), False
    except DeniedError:
        exists, is_hidden = True, True
    store.planned_experiment()
    if is_hidden:
        # The server gives one answer for a free name and for a hidden model. Only taking the name tells them apart.
        create_model(store, name)
    if exists:
        require_edit(store, name, f"add a version to {name}", f"; or {_ANOTHER_NAME}")
        # Only a search tells a job that its version was made, or that it already exists.
        require_searchable(store, name)
    return exists


def create_model(store: Store, name: str) -> None:
    """Create the model unless it exists. Raises as `require_registrable` does, since the name may be taken by now."""
    try:
        with store.client(f"create the model {name}", "the right to create models") as client:
            client.create_registered_model(name)
    except AlreadyExistsError:
        _exists(store, name)
    except DeniedError:
        with suppress(DeniedError):
            if _exists(store, name):
                return
        raise


def require_edit(store: Store, name: str, action: str, otherwise: str = "") -> None:
    """Raise `DeniedError` unless the user may tag the model, which takes the same right as a version or an alias."""
    if is_http(store.registry_uri):
        with only_denial(), store.registry(action, edit_on(name) + otherwise) as registry:
            registry.set_registered_model_tag(name, "", "")


def links_to(store: Store, model: Any) -> dict[str, str]:
    """The logged model's `model_id` and `run_id`, leaving out any that the registry would refuse on a version.

    A registry on another server looks both up in its own tracking store. Raises `PermanentError` if it would also
    refuse the model's location.
    """
    links = {"run_id": model.source_run_id, "model_id": model.model_id}
    if not store.is_server or store.registry_uri == store.tracking_uri:
        return links
    try:
        with Store.at(store.registry_uri).client("find the logged model") as client:
            client.get_logged_model(model.model_id)
        return links
    except (NotFoundError, NoEndpointError):
        del links["model_id"]
    except DeniedError:
        links.clear()
    place = model.artifact_location
    if re.match(r"/|file:|mlflow-artifacts:|https?://.*/mlflow-artifacts/", place):
        raise PermanentError(
            f"the registry at {store!r} has a tracking store of its own, so it takes no version whose files are on a "
            f"disk or behind a proxy, as {without_credentials(place)} is.",
            "set MLFLOW_EXPERIMENT_NAME to an experiment whose location is a bucket, or unset MLFLOW_REGISTRY_URI.",
        )
    return links


def require_logged_models(store: Store) -> None:
    if is_server(store.tracking_uri):
        try:
            with suppress(NotFoundError, DeniedError), store.client("look for logged models") as client:
                client.get_logged_model(_NO_MODEL)
        except NoEndpointError as error:
            raise PermanentError(
                f"the server at {without_credentials(store.tracking_uri)} has no logged models, in which modelops "
                "keeps a version's files.",
                "check the URI, or upgrade the server to MLflow 3. Until then, --output writes to a file.",
            ) from error


def _exists(store: Store, name: str) -> bool:
    from mlflow.prompt.registry_utils import has_prompt_tag

    try:
        with store.registry(f"use the name {name}", f"EDIT on what has that name; or {_ANOTHER_NAME}") as registry:
            found = registry.get_registered_model(name)
    except NotFoundError:
        return False
    if has_prompt_tag(found._tags):
        raise InputError(
            f"'{found.name}' is the name of a prompt, which a model's version would break.", f"{_ANOTHER_NAME}."
        )
    if found.name != name:
        raise InputError(
            f"this store takes '{name}' for its model '{found.name}', and a second spelling breaks its model list.",
            f"write '{found.name}', or {_ANOTHER_NAME}.",
        )
    return True
