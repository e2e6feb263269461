"""Files that only MLflow's own transfer reaches. Each passes through a temporary file."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from modelops.base.errors import MissingError, ModelopsError, PermanentError
from modelops.base.progress import track
from modelops.base.text import without_credentials
from modelops.registry.client.failures import NotFoundError
from modelops.registry.client.store import Store
from modelops.storage.local import LocalFile, os_errors
from modelops.storage.location import Location, OpenFile, safe_path
from modelops.storage.scratch import scratch_folder


class RepositoryLocation(Location):
    """A path within one of MLflow's artifact repositories, such as a bucket on GCS."""

    def __init__(self, store: Store, root: str, path: str = "") -> None:
        self._store, self._root, self._path = store, root, path
        self.uri = without_credentials(f"{root}/{path}".rstrip("/"))

    @property
    def is_streamed(self) -> bool:
        return False

    def child(self, path: str) -> Self:
        return type(self)(self._store, self._root, f"{self._path}/{safe_path(path)}".lstrip("/"))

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

    def open(self) -> OpenFile:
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
        try:
            with self._repository(f"delete {self.uri}") as repository:
                try:
                    repository.delete_artifacts(self._path or None)
                except NotImplementedError:
                    raise PermanentError(
                        f"cannot delete {self.uri}: MLflow cannot delete from this kind of storage.",
                        "delete it with the storage's own tools, and run this again.",
                    ) from None
        except ModelopsError:
            # Azure Blob fails if there is nothing to delete, and its error has no code of its own.
            if self._may_exist():
                raise

    def _may_exist(self) -> bool:
        with suppress(ModelopsError), self._repository(f"list {self.uri}") as repository:
            if self.files():
                return True
            # A file lists as nothing, but its folder shows it.
            beside = repository.list_artifacts(self._path.rpartition("/")[0] or None) if self._path else []
            return any(item.path == self._path and not item.is_dir for item in beside)
        return True

    @contextmanager
    def _repository(self, action: str) -> Iterator[Any]:
        with self._store.client(action):
            from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

            yield get_artifact_repository(self._root, self._store.tracking_uri, self._store.registry_uri)
