"""Where MLflow keeps files: reached directly if local or on S3, and otherwise through MLflow's own transfer."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from modelops.core.errors import MissingError
from modelops.core.progress import track
from modelops.core.text import without_credentials
from modelops.registry.store import NotFoundError, Store
from modelops.registry.versions import Version
from modelops.storage.local import LocalFile, os_errors
from modelops.storage.locate import locate
from modelops.storage.location import Location, safe_path
from modelops.storage.scratch import scratch_folder


def version_uri(store: Store, version: Version) -> str:
    """The URI of the storage that holds a version's files."""
    with store.client(f"find the files of {version.ref}") as client:
        return resolve_uri(store, client.get_model_version_download_uri(version.name, str(version.number)))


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
    is_direct = uri.startswith(("s3://", "file:")) or not re.match(r"[A-Za-z][\w+.\-]+:", uri)
    is_plain_url = uri.startswith(("http://", "https://")) and "/mlflow-artifacts/" not in uri
    if is_direct or is_plain_url:
        return locate(uri, store.fence)
    store.fence.require_inside(uri)
    return RepositoryLocation(store, uri.rstrip("/"))


class RepositoryLocation(Location):
    """A path within one of MLflow's artifact repositories, such as a server's proxy."""

    def __init__(self, store: Store, root: str, path: str = "") -> None:
        self._store, self._root, self._path = store, root, path
        self.uri = without_credentials(f"{root}/{path}".rstrip("/"))

    @property
    def is_streamed(self) -> bool:
        return False

    def child(self, path: str) -> "RepositoryLocation":
        return RepositoryLocation(self._store, self._root, f"{self._path}/{safe_path(path)}".lstrip("/"))

    def files(self) -> dict[str, int] | None:
        with self._repository(f"list {self.uri}") as repository:
            found, pending = {}, [self._path]
            for folder in pending:
                for item in repository.list_artifacts(folder or None):
                    if item.is_dir:
                        pending.append(item.path)
                    else:
                        found[item.path.removeprefix(f"{self._path}/" if self._path else "")] = item.file_size or 0
        # A file and a missing path both list as nothing. Opening tells them apart.
        return found or None

    def open(self) -> LocalFile:
        root, _, path = (self._root, "", self._path) if self._path else self._root.rpartition("/")
        with scratch_folder() as folder, track(f"Downloading {self.name}", 0):
            try:
                with RepositoryLocation(self._store, root)._repository(f"download {self.uri}") as repository:
                    downloaded = repository.download_artifacts(path, str(folder))
            except Exception as error:
                if isinstance(error, NotFoundError) or re.search(
                    r"\b404\b|RESOURCE_DOES_NOT_EXIST", str(error.__cause__)
                ):
                    raise MissingError(f"{self.uri} does not exist.") from error
                raise
            # The open file outlives its folder.
            return LocalFile(Path(downloaded), self.uri)

    def put(self, file: Path) -> None:
        folder, _, name = self._path.rpartition("/")
        with ExitStack() as stack:
            if file.name != name:  # MLflow names an artifact after its local file
                link = stack.enter_context(scratch_folder()) / name
                with os_errors("write", link):
                    link.symlink_to(file.absolute())
                file = link
            with self._repository(f"upload {self._path}") as repository:
                repository.log_artifact(str(file), folder or None)

    def remove(self) -> None:
        with self._repository(f"delete {self.uri}") as repository:
            repository.delete_artifacts(self._path or None)

    @contextmanager
    def _repository(self, action: str) -> Iterator[Any]:
        with self._store.client(action):
            from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

            yield get_artifact_repository(self._root, self._store.tracking_uri, self._store.registry_uri)
