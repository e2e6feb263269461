"""Registry versions: finding one, and searching for many."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from modelops.base.errors import InputError, StoreError
from modelops.base.refs import VersionRef
from modelops.base.text import some, suggest
from modelops.records.job_key import job_key
from modelops.registry.client import tags
from modelops.registry.client.failures import DeniedError, NotFoundError
from modelops.registry.client.store import Store, registry_of

PROMPT_TAG = "mlflow.prompt.is_prompt"
HIDDEN_HINT = (
    f"MLflow hides a name's versions once one of them has the tag {PROMPT_TAG}. Remove that tag with "
    "delete_model_version_tag. If the name is a prompt's, or the tagged version has been deleted, copy the hidden "
    "versions to another name with copy_model_version, and delete the originals (on a prompt: delete_prompt_version)."
)


@dataclass(frozen=True)
class Version:
    name: str
    number: int
    source: str
    run_id: str | None
    tags: Mapping[str, str]
    description: str
    created: int
    """Milliseconds since 1970."""

    @classmethod
    def of(cls, found: Any) -> Version:
        return cls(
            found.name,
            int(found.version),
            found.source or "",
            found.run_id or found.tags.get(tags.RUN),
            dict(found.tags),
            found.description or "",
            found.creation_timestamp,
        )

    @property
    def ref(self) -> str:
        return f"{self.name}@v{self.number}"

    @property
    def id(self) -> str:
        """An id that survives a rename, and differs when a recreated model reuses the version's number."""
        return job_key(self.number, self.created, self.source)[:32]

    @property
    def model_id(self) -> str | None:
        """The id of the logged model that holds the version's files, or None.

        modelops registers that model's folder as the source, while other tools register its `models:/` URI.
        """
        found = re.fullmatch(r"models:/(m-\w+)", self.source)
        if found is None and self.has_our_tags:
            found = re.search(r"/(m-[0-9a-f]{32})/artifacts$", self.source)
        return found[1] if found else None

    @property
    def has_our_tags(self) -> bool:
        return tags.JOB in self.tags

    @property
    def is_ours(self) -> bool:
        """Whether modelops made this very version, and so its run."""
        return self.has_our_tags and self.copied_from is None

    @property
    def copied_from(self) -> VersionRef | None:
        """The version that this one is a copy of, or None.

        A copy has its original's tags, so they say nothing about how the copy was made.
        """
        found = re.fullmatch(r"models:/([^/]+)/([0-9]+)", self.source)
        return VersionRef(found[1], int(found[2])) if found else None


def get_version(store: Store, ref: VersionRef) -> Version:
    """The version that `ref` names now."""
    if isinstance(ref.selector, int):
        try:
            if 0 < ref.selector < 1 << 31:
                with store.client(f"find {ref}") as client:
                    return Version.of(client.get_model_version(ref.name, str(ref.selector)))
        except NotFoundError:
            aliases(store, ref.name)
        except DeniedError:
            # With authentication this is also the answer for a model that does not exist.
            aliases(store, ref.name)
            raise
    elif ref.selector != "latest":
        holders = aliases(store, ref.name)
        if ref.selector in holders:
            return get_version(store, VersionRef(ref.name, holders[ref.selector]))
        hint = (
            f"write {ref.name}@v{ref.selector} for a version."
            if ref.selector.isdigit()
            else suggest(ref.selector, holders)
        )
        raise NotFoundError(f"{ref.name} has no alias '{ref.selector}'.", hint)
    numbers = [version.number for version in versions_of(store, ref.name)]
    if ref.selector == "latest" and numbers:
        return get_version(store, VersionRef(ref.name, numbers[-1]))
    aliases(store, ref.name)
    if ref.selector == "latest":
        require_searchable(store, ref.name)
    hint = (
        f"its versions are {some((f'v{number}' for number in reversed(numbers)), 10)}." if numbers else "it has none."
    )
    raise NotFoundError(f"{ref.name} has no version {ref.selector}.", hint)


def require_searchable(store: Store, name: str) -> None:
    """Raise `InputError` if the model has versions and MLflow's search shows none of them."""

    def shows_any() -> bool:
        with store.registry("search the versions") as registry:
            return bool(registry.search_model_versions(_roughly("name", name), 1))

    # The second search rules out a first version that was made just after the first search.
    if not shows_any() and get_model(store, name).latest_versions and not shows_any():
        raise InputError(f"{name} has versions, but MLflow's search does not list them.", HIDDEN_HINT)


def find_version(store: Store, name: str, number: int) -> Version | None:
    """Look up a version. Returns None if it does not exist or is hidden from this user; a server may not say which."""
    try:
        return get_version(store, VersionRef(name, number))
    except (NotFoundError, DeniedError):
        return None


def aliases(store: Store, name: str) -> dict[str, int]:
    return {alias: int(number) for alias, number in get_model(store, name).aliases.items()}


def get_model(store: Store, name: str) -> Any:
    try:
        with store.client(f"find the model {name}") as client:
            return client.get_registered_model(name)
    except NotFoundError:
        if not store.exists:
            raise
        raise NotFoundError(
            f"there is no model named '{name}' in {store!r}.", suggest(name, model_names(store))
        ) from None
    except DeniedError as error:
        raise DeniedError(
            f"there is no model named '{name}' in {store!r}, or you may not read it (403).",
            f"if it exists, you need READ on it. If not: {suggest(name, model_names(store))}",
        ) from error


def download_uri(store: Store, version: Version) -> str:
    """Where the registry says that a version's files are. It may still be a `runs:/` URI."""
    with store.registry(f"find the files of {version.ref}", f"READ on the model {version.name}") as registry:
        return str(registry.get_model_version_download_uri(version.name, str(version.number)))


def model_names(store: Store) -> list[str]:
    return list(aliases_by_model(store))


def aliases_by_model(store: Store) -> dict[str, dict[str, int]]:
    with store.client("list the models") as client:
        found = paged(lambda token: client.search_registered_models(max_results=1000, page_token=token))
        return {model.name: {alias: int(number) for alias, number in model.aliases.items()} for model in found}


def versions_of(store: Store, name: str) -> list[Version]:
    return [version for version in search_versions(store, _roughly("name", name)) if version.name == name]


def tagged(store: Store, key: str, value: str) -> list[Version]:
    found = search_versions(store, _roughly(f"tags.`{key}`", value))
    return [version for version in found if version.tags.get(key) == value]


def _roughly(field: str, value: str) -> str:
    """A search filter for `field` = `value`.

    Quotes cannot be escaped, so a value that has any is matched loosely, and the caller must check the results.
    """
    loose = re.sub(r"""['"\\`]""", "_", value)
    return f"{field} = '{value}'" if loose == value else f"{field} LIKE '{loose}'"


def search_versions(store: Store, condition: str = "") -> list[Version]:
    """Every match, by name and then number. That order does not shift when a version is tagged between pages."""
    with store.client("search the versions") as client:
        order = ["name ASC", "version_number ASC"]
        found = paged(lambda token: client.search_model_versions(condition, 1000, order, token))
        return [Version.of(version) for version in found]


def job_versions(store: Store, name: str, job: str, parent: Version | None) -> list[Version]:
    """The results of `job` under `name`, lowest first. There is more than one only during a race.

    Damaged versions do not count, and neither do those made from an earlier version with the parent's name and number.
    """

    def is_of_a_namesake(version: Version) -> bool:
        named, identified = version.tags.get(tags.PARENT), version.tags.get(tags.PARENT_ID)
        return parent is not None and named == parent.ref and identified != parent.id

    found = tagged(store, tags.JOB, job) if store.exists else []
    return [
        item for item in found if item.name == name and tags.DAMAGED not in item.tags and not is_of_a_namesake(item)
    ]


def tag_version(store: Store, version: Version, key: str, value: str) -> None:
    name, number = version.name, str(version.number)
    store.upsert(
        f"tag {version.ref}",
        lambda client: registry_of(client).set_model_version_tag(name, number, key, value),
        edit_on(name),
    )


def tag_model(store: Store, name: str, key: str, value: str | None) -> None:
    """Set a registered model's tag or, given None, delete it."""
    if value is None:
        store.upsert(
            f"untag {name}", lambda client: registry_of(client).delete_registered_model_tag(name, key), edit_on(name)
        )
    else:
        store.upsert(
            f"tag {name}", lambda client: registry_of(client).set_registered_model_tag(name, key, value), edit_on(name)
        )


def edit_on(name: str) -> str:
    return f"EDIT on the model {name}"


def versions_from_run(store: Store, run_id: str) -> list[Version]:
    return search_versions(store, f"run_id = '{run_id}'") or tagged(store, tags.RUN, run_id)


def children_of(store: Store, parent: Version) -> list[Version]:
    return made_from(store, parent.ref, parent.id)


def made_from(store: Store, ref: str, version_id: str | None) -> list[Version]:
    """The versions that have this version or file as their base, then those that have it as another parent."""
    found = tagged(store, tags.PARENT, ref) if version_id is None else tagged(store, tags.PARENT_ID, version_id)
    found += search_versions(store, f"tags.`{other_parent_tag(ref, version_id)}` != ''")
    return list({version.id: version for version in found if version.copied_from is None}.values())


def other_parent_tag(ref: str, version_id: str | None) -> str:
    return tags.OTHER_PARENT + (version_id or job_key(ref)[:32])


def paged(fetch: Callable[[str | None], Any]) -> Iterator[Any]:
    token = None
    while True:
        page = fetch(token)
        yield from page
        if not page.token:
            return
        if page.token == token:
            raise StoreError("the MLflow server sent the same page twice.")
        token = page.token
