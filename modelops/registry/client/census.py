"""Finding the versions that MLflow's search leaves out, before anything is deleted for want of a version.

The search hides a whole name once any of its versions, even a deleted one, has the prompt tag. A search for that tag
shows only the versions that have it. A registered model still reports its latest versions, and numbers are given out
in order, so the others can be asked for one by one.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from modelops.registry.client.failures import DeniedError, NotFoundError
from modelops.registry.client.store import Store
from modelops.registry.client.versions import PROMPT_TAG, Version, paged, search_versions

_KINDS = ("", f"tags.`{PROMPT_TAG}` = 'true'")
"""The search filters for models and for prompts."""
_NEWEST = 100


@dataclass
class Census:
    """Two independent looks at one registry: the search for versions, and each registered model."""

    store: Store
    _models: dict[str, Any] = field(default_factory=dict)
    _deleted: set[tuple[str, int, int]] = field(default_factory=set)
    """Each deleted version's name, its model's creation time and its number. MLflow cannot restore one."""

    def search(self) -> list[Version]:
        """The versions that the search shows, including those of prompts."""
        # Models come first, so that a version that is made meanwhile is not taken for a hidden one.
        with self.store.registry("list the models") as registry:
            for kind in _KINDS:
                models = paged(partial(registry.search_registered_models, kind, 1000, ["name ASC"]))
                self._models |= {model.name: model for model in models}
        return [version for kind in _KINDS for version in search_versions(self.store, kind)]

    def missing_from(self, listed: Iterable[Version]) -> list[Version]:
        """The versions that exist although the last `search` did not list them. Each gap costs one request."""
        ids = {(version.name, version.number): version.id for version in listed}
        found = [
            version
            for name, model in self._models.items()
            for number in range(1, _highest_number(model) + 1)
            if (name, number) not in ids and (version := self._fetch(model, number))
        ]
        # A store that ignores case can list a version under another spelling than its model's.
        return [version for version in found if ids.get((version.name, version.number)) != version.id]

    def newest(self) -> Sequence[Version]:
        """The versions that were made last, according to both looks."""
        with self.store.registry("search the versions") as registry:
            found = list(registry.search_model_versions("", _NEWEST, ["creation_timestamp DESC"]))
            for kind in _KINDS:
                models = registry.search_registered_models(kind, _NEWEST, ["last_updated_timestamp DESC"])
                found += [version for model in models for version in model.latest_versions or ()]
        return [Version.of(version) for version in found]

    def _fetch(self, model: Any, number: int) -> Version | None:
        if (key := (model.name, model.creation_timestamp, number)) not in self._deleted:
            with suppress(NotFoundError, DeniedError), self.store.registry(f"find {model.name}@v{number}") as registry:
                return Version.of(registry.get_model_version(model.name, str(number)))
            self._deleted.add(key)
        return None


def every_version(store: Store) -> list[Version]:
    """All the versions that this user may read, whether or not the search shows them."""
    census = Census(store)
    listed = census.search()
    return [*listed, *census.missing_from(listed)]


def _highest_number(model: Any) -> int:
    numbers = [*(version.version for version in model.latest_versions or ()), *model.aliases.values()]
    return max(map(int, numbers), default=0)
