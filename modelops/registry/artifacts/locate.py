"""Finding MLflow's files: on a disk, on S3, behind a server's proxy, or in any other artifact repository."""

import re

from modelops.base.text import without_credentials
from modelops.registry.artifacts.repository import RepositoryLocation
from modelops.registry.client.failures import NotFoundError
from modelops.registry.client.store import Store
from modelops.registry.client.versions import Version, download_uri
from modelops.storage.locate import locate
from modelops.storage.location import Location, safe_path


def version_uri(store: Store, version: Version) -> str:
    """The URI of the storage that holds a version's files."""
    return store.places.get(version.id) or resolve_uri(store, download_uri(store, version))


def resolve_uri(store: Store, uri: str) -> str:
    """Follow a `runs:/` or logged model URI to the storage behind it."""
    with store.client(f"find {without_credentials(uri)}") as client:
        if found := re.fullmatch(r"models:/(m-\w+)/?", uri):
            return str(client.get_logged_model(found[1]).artifact_location)
        if not (found := re.fullmatch(r"runs:/+([^/]+)/*(.*?)/*", uri)):
            return uri
        run, path = client.get_run(found[1]), found[2] and safe_path(found[2])
        # In MLflow 3, runs:/RUN/NAME may mean the model that the run logged under that name.
        first, _, rest = path.partition("/")
        for output in run.outputs.model_outputs if run.outputs else ():
            try:
                with store.client("find a logged model"):
                    model = client.get_logged_model(output.model_id)
            except NotFoundError:
                continue
            if model.name == first:
                return _below(model.artifact_location, rest)
        return _below(run.info.artifact_uri, path)


def _below(root: str, path: str) -> str:
    if root.startswith(("file:", "mlflow-artifacts:", "http:", "https:")):  # in those, # and ? would end the path
        path = path.replace("#", "%23").replace("?", "%3F")
    return f"{root}/{path}".rstrip("/")


def artifact_location(store: Store, uri: str) -> Location:
    is_direct = uri.startswith(("s3://", "hf://", "file:")) or not re.match(r"[A-Za-z][\w+.\-]+:", uri)
    is_plain_url = uri.startswith(("http://", "https://")) and "/mlflow-artifacts/" not in uri
    if is_direct or is_plain_url:
        return locate(uri, store.fence)
    store.fence.require_inside(uri)
    if uri.startswith("mlflow-artifacts:") or re.match(r"https?://.*/mlflow-artifacts/artifacts(/|$)", uri):
        from modelops.registry.artifacts.proxy.location import ProxyLocation

        return ProxyLocation(store, uri.rstrip("/"))
    return RepositoryLocation(store, uri.rstrip("/"))
