"""The list of children and exports on a parent's page. MLflow itself shows no such links."""

import re

from modelops.core.errors import StoreError
from modelops.core.refs import VersionRef
from modelops.registry import tags
from modelops.registry.pages import markdown as md
from modelops.registry.runs import search_runs
from modelops.registry.store import Store
from modelops.registry.versions import Version, children_of, edit_on, get_version

_BEGIN, _END = "<!-- modelops:begin -->", "<!-- modelops:end -->"
_BLOCK = re.compile(f"{_BEGIN}(?:(?!{_BEGIN}).)*?{_END}", re.S)
_DESCRIPTION_LIMIT = 4990


def update_backlinks(store: Store, parent: Version) -> None:
    """Rebuild our block of the description from a search, leaving the owner's text as it is."""
    # Descriptions have no compare-and-swap, so look again after writing, in case another writer got in between.
    for _ in range(3):
        items = _items(store, parent)
        current = get_version(store, VersionRef(parent.name, parent.number))
        wanted = _with_block(current.description, items)
        if wanted == current.description or current.id != parent.id:
            return
        with store.client(f"update the page of {parent.ref}", edit_on(parent.name)) as client:
            client.update_model_version(parent.name, str(parent.number), wanted)


def _items(store: Store, parent: Version) -> list[str]:
    items = [
        (child.created, f"{md.link(child.ref, md.version_url(child.name, child.number))}: {_first_sentence(child)}")
        for child in children_of(store, parent)
    ]
    condition = (
        f"tags.`{tags.PARENT_ID}` = '{parent.id}' AND tags.`{tags.EXPORT}` != '' AND attributes.status = 'FINISHED'"
    )
    for run in search_runs(store, condition, everywhere=True):
        label = f"{run.tags[tags.EXPORT]} export {run.id[:8]}"
        items.append((run.started, md.link(label, md.run_url(run.experiment_id, run.id))))
    return [f"- {item}" for _, item in sorted(items, reverse=True)]


def _first_sentence(child: Version) -> str:
    found = re.match(r"(?:Imported|Edited|Converted) [^\n]{1,200}?\.(?= )", child.description)
    return found[0] if found else md.text(child.tags.get(tags.LAYOUT, ""))


def _with_block(description: str, items: list[str]) -> str:
    for shown in range(min(len(items), 20), -1, -1):
        more = [f"- {len(items) - shown} more: see {md.code('modelops lineage')}"] if shown < len(items) else []
        block = (
            "\n".join([_BEGIN, "", "**Made from this version**", "", *items[:shown], *more, "", _END]) if items else ""
        )
        if found := _BLOCK.search(description):
            result = description[: found.start()] + block + description[found.end() :]
        else:
            result = "\n\n".join(filter(None, [description, block]))
        if len(result) <= _DESCRIPTION_LIMIT:
            return result
    raise StoreError("its description has no room for them.")
