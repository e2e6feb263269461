"""Bringing a version's description up to date: our lists on it, and its links. The owner's text stays as it is."""

import re
from collections.abc import Sequence
from urllib.parse import unquote

from modelops.base.errors import StoreError
from modelops.base.refs import VersionRef
from modelops.registry.client import tags
from modelops.registry.client.failures import DeniedError
from modelops.registry.client.store import Store
from modelops.registry.client.versions import Version, edit_on, find_version, get_version, versions_from_run
from modelops.registry.pages import markdown as md
from modelops.registry.pages.lists import Links, Section
from modelops.registry.runs import search_runs

_BEGIN, _END = "<!-- modelops:begin -->", "<!-- modelops:end -->"
_BLOCK = re.compile(f"{_BEGIN}(?:(?!{_BEGIN}).)*?{_END}", re.S)
_PARENT_LINE = re.compile(r"^\*\*Parent:\*\* .*$", re.M)
_VERSION_LINK = re.compile(
    r"\[(?P<label>[^\]]*)\]\(#/models/(?P<name>[^/)]+)/versions/(?P<number>[0-9]{1,9})[^)]*\)"
    r"(?P<lasting> \(\[run\]\(#/runs/(?P<run>\w+)[^)]*\)\))?"
)
_DESCRIPTION_LIMIT = 4990
_MOST_ITEMS = 20


def refresh_page(store: Store, version: Version, child: Version | None = None) -> None:
    """Rebuild our block of the description from a search, and mend links to parents that have been renamed.

    On a page that lists nothing yet, a new `child` is written first, so that one search is enough to confirm the page.
    """
    if child is not None and _BEGIN not in version.description:
        _update(store, version, Links([child], []))
    # Descriptions have no compare-and-swap, so look again after writing, in case another writer got in between.
    for _ in range(3):
        if not _update(store, version, Links.of(store, version)):
            return


def _update(store: Store, version: Version, links: Links) -> bool:
    """Make the page show these links. Returns whether it had to be written."""
    # Read last, so that an edit by its owner is least likely to be overwritten.
    current = get_version(store, VersionRef(version.name, version.number))
    wanted = _with_block(_with_parents_found(store, current), links.sections(current))
    if wanted == current.description or current.id != version.id:
        return False
    with store.registry(f"update the page of {version.ref}", edit_on(version.name)) as registry:
        registry.update_model_version(version.name, str(version.number), wanted)
    return True


def _with_block(description: str, sections: Sequence[Section]) -> str:
    for shown in range(_MOST_ITEMS, -1, -1):
        texts = [section.text(shown) for section in sections if section.items]
        block = "\n\n".join([_BEGIN, "&nbsp;", *texts, _END]) if texts else ""
        if found := _BLOCK.search(description):
            result = description[: found.start()] + block + description[found.end() :]
        else:
            result = "\n\n".join(filter(None, [description, block]))
        if len(result) <= _DESCRIPTION_LIMIT:
            return result
    raise StoreError("its description has no room for them.")


def _with_parents_found(store: Store, version: Version) -> str:
    others = (key.removeprefix(tags.OTHER_PARENT) for key in version.tags if key.startswith(tags.OTHER_PARENT))
    parent_ids = {*others, *filter(None, [version.tags.get(tags.PARENT_ID)])}

    def mended(link: re.Match[str]) -> str:
        try:
            holder = find_version(store, unquote(unquote(link["name"])), int(link["number"]))
            if holder is not None and holder.id in parent_ids:
                return link[0]
            renamed = _by_run(store, parent_ids, int(link["number"]), link["run"])
        except DeniedError:
            return link[0]
        if renamed is None:
            return f"{link['label']} (renamed or deleted){link['lasting'] or ''}"
        return md.version_link(renamed.name, renamed.number, renamed.run_id)

    if not (parent_ids and version.is_ours):
        return version.description
    return _PARENT_LINE.sub(lambda line: _VERSION_LINK.sub(mended, line[0]), version.description, count=1)


def _by_run(store: Store, ids: set[str], number: int, run_id: str | None) -> Version | None:
    """Find a renamed parent through its run.

    Release 1's links do not name the run, so it is then found by the tag that says which version it made.
    """
    conditions = () if run_id else [f"tags.`{tags.MADE}` LIKE '{own} %'" for own in ids if own.isalnum()]
    run_ids = [run_id] if run_id else [run.id for run in search_runs(store, *conditions, everywhere=True)]
    found = (version for each in run_ids for version in versions_from_run(store, each))
    return next((version for version in found if version.id in ids and version.number == number), None)
