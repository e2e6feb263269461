"""Whether searches show everything. A server with authentication silently leaves out what its user may not read."""

from contextlib import suppress
from urllib.parse import urlsplit

import requests

from modelops.base.errors import StoreError
from modelops.base.text import without_credentials
from modelops.registry.client.store import Store

_SECONDS = 30


def why_partial(store: Store) -> str | None:
    """Why this user's searches of the registry may leave versions out, or None if they cannot."""
    scheme = urlsplit(store.registry_uri).scheme.partition("+")[0]
    with store.client("find out who is logged in"):
        from mlflow.store.db.db_types import DATABASE_ENGINES

        if scheme in DATABASE_ENGINES:
            return None
        if scheme not in ("http", "https"):
            return f"{store!r} is neither a database nor an MLflow server, and may hide versions"
        reply = _current_user(store)
        if reply.status_code >= 500 or reply.status_code == 429:
            raise StoreError(f"cannot find out who is logged in: {store!r} answered {reply.status_code}.")
        with suppress(ValueError, LookupError, TypeError):
            user = reply.json()["user"]
            if user["is_admin"] is True:
                return None
            return f"{user['username']} is not an admin of {store!r}, which hides the versions that a user may not read"
        # Older servers and other makers' log-ins lack that endpoint too, so its absence proves nothing.
        if reply.status_code == 404 and _answers_anyone(store):
            return None
    return f"{store!r} asks for a log-in, and does not say that this user is an admin, so it may hide versions"


def _current_user(store: Store) -> requests.Response:
    from mlflow.utils.credentials import get_default_host_creds
    from mlflow.utils.rest_utils import http_request

    credentials = get_default_host_creds(store.registry_uri)
    reply: requests.Response = http_request(credentials, "/api/2.0/mlflow/users/current", "GET", timeout=_SECONDS)
    return reply


def _answers_anyone(store: Store) -> bool:
    """Whether the server lists its versions for a request that has no credentials at all."""
    from mlflow.utils.credentials import get_default_host_creds
    from mlflow.utils.workspace_context import get_request_workspace
    from mlflow.utils.workspace_utils import WORKSPACE_HEADER_NAME

    workspace = get_request_workspace()
    with suppress(requests.exceptions.SSLError, requests.JSONDecodeError):  # it wants a certificate, or shows a form
        reply = requests.get(
            f"{without_credentials(store.registry_uri).rstrip('/')}/api/2.0/mlflow/model-versions/search",
            params={"max_results": 1},
            headers={WORKSPACE_HEADER_NAME: workspace} if workspace else {},
            auth=lambda request: request,  # or requests would take a password from .netrc
            verify=get_default_host_creds(store.registry_uri).verify,
            allow_redirects=False,
            timeout=_SECONDS,
        )
        return reply.status_code == 200 and set(reply.json()) <= {"model_versions", "next_page_token"}
    return False
