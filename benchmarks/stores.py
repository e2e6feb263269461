"""Putting a store back as it was between two runs of a job."""

from modelops.registry.artifacts.locate import artifact_location, version_uri
from modelops.registry.client.store import Store
from modelops.registry.client.versions import versions_of


def clear(store: Store, name: str = "jasper", kept: int = 1) -> None:
    for version in versions_of(store, name)[kept:]:
        artifact_location(store, version_uri(store, version)).remove()
        with store.client("delete a version") as client:
            client.delete_model_version(name, str(version.number))
