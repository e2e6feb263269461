"""Checks on a server before MLflow's client uses it: whether it is supported and answers, and the login name."""

import configparser
import re
from contextlib import suppress
from urllib.parse import unquote

from modelops.base.errors import PermanentError, StoreError
from modelops.base.text import without_credentials

_CANNOT_WORK = {
    r"(databricks-)?uc(:|$)": "Unity Catalog, which cannot search versions by their tags, and demands signatures",
    r"azureml:": "Azure ML, which has no logged models",
    r"https?://.*/api/v4/projects/.*/ml/mlflow/?$": "GitLab, which has no logged models",
}


def is_server(uri: str) -> bool:
    """Whether the store is behind MLflow's REST API. SageMaker's and Databricks's are, without an HTTP URI."""
    return re.match(r"https?://|arn:|databricks(:|$)", uri) is not None


def is_http(uri: str) -> bool:
    """Whether `uri` is MLflow's own server, where one right covers all writes. Cloud services grant rights per call."""
    return uri.startswith(("http://", "https://"))


def require_supported(uri: str) -> None:
    for pattern, reason in _CANNOT_WORK.items():
        if re.match(pattern, uri):
            raise PermanentError(
                f"modelops cannot work with {without_credentials(uri)}: it is {reason}.",
                "use an MLflow 3 server or database, or download the checkpoint and transform it with --output.",
            )


def require_reachable(uri: str) -> None:
    """Fail at once where MLflow's client would retry for minutes. Only an HTTP URI can be tried."""
    if not is_http(uri):
        return
    import requests
    from mlflow.utils.credentials import get_default_host_creds

    settings = get_default_host_creds(uri)
    tls = {"cert": settings.client_cert_path, "verify": settings.verify}
    try:
        requests.get(f"{uri.rstrip('/')}/health", timeout=(4, 8), allow_redirects=False, **tls)
    except requests.exceptions.SSLError:
        pass  # it is there, and the client's first call will say what is wrong
    except requests.RequestException as error:
        cause = "it did not answer in time" if isinstance(error, requests.Timeout) else "the connection failed"
        hint = "check that URI (by default, MLFLOW_TRACKING_URI), and that the server is running."
        if uri.startswith("https:") and not settings.client_cert_path:
            hint += " If it wants a client certificate, set MLFLOW_TRACKING_CLIENT_CERT_PATH."
        raise StoreError(f"cannot reach the MLflow server at {without_credentials(uri)}: {cause}.", hint) from None


def login_name(uri: str) -> str | None:
    """The user name that MLflow's client logs in to this server with, or None."""
    if not is_server(uri):
        return None
    if in_uri := re.match(r"https?://([^/:@]+):[^/]*@", uri):
        return unquote(in_uri[1])
    from mlflow.utils.credentials import read_mlflow_creds

    with suppress(configparser.Error):  # the client reports a damaged credentials file itself
        return read_mlflow_creds().username
    return None
