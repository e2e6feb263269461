"""The commands about a version's past."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

import modelops
from modelops.base.errors import CheckError
from modelops.cli import options
from modelops.cli.replies import Reply
from modelops.cli.result_text import check_lines, with_layout

if TYPE_CHECKING:
    from modelops.registry.relatives import Relative

Expect = Annotated[str | None, typer.Option("--expect", metavar="FINGERPRINT", help="Fail on any other fingerprint.")]


def lineage(ref: options.Ref, tracking_uri: options.TrackingUri = None) -> Reply:
    """Draw a version's ancestors and descendants."""
    from modelops.registry.relatives import Relative

    found = modelops.lineage(ref, tracking_uri=tracking_uri)
    own = Relative(found.ref, found.layout, None, found.made_by, other_parents=tuple(found.other_parents))
    if found.ancestors:
        own = replace(own, parent=found.ancestors[0].ref, parent_registry=found.ancestors[0].registry)
    undrawn = list(found.ancestors)
    lines = _chain(own, undrawn)
    lines[-1] += "  <- this one"
    lines += _branches(found.descendants, found.ref, "    " * (len(lines) - 1), set())
    while undrawn:
        lines += ["", f"The parent {undrawn[0].ref}:", *_chain(undrawn.pop(0), undrawn)]
    return Reply(found, "\n".join(lines))


def _chain(last: Relative, undrawn: list[Relative]) -> list[str]:
    """Draw `last` below its chain of bases, and remove those bases from `undrawn`."""
    chain = [last]
    while base := next((item for item in undrawn if item.is_base_of(chain[0])), None):
        undrawn.remove(base)
        chain.insert(0, base)
    labels = list(map(_label, chain))
    if chain[0].parent is not None:
        labels.insert(0, f"{chain[0].parent} (see above)")
    return ["    " * (depth - 1) + "└── " + label if depth else label for depth, label in enumerate(labels)]


def _branches(relatives: Sequence[Relative], parent: str, indent: str, drawn: set[int]) -> Iterator[str]:
    # A reused number can put one ref in the tree twice, so each relative is drawn only once.
    children = [item for item in relatives if item.parent == parent and id(item) not in drawn]
    drawn.update(map(id, children))
    for child in children:
        is_last = child is children[-1]
        yield indent + ("└── " if is_last else "├── ") + _label(child)
        yield from _branches(relatives, child.ref, indent + ("    " if is_last else "│   "), drawn)


def _label(relative: Relative) -> str:
    from modelops.records.route import UNNAMED

    parts = (with_layout(relative.ref, relative.layout), relative.made_by and f"by {relative.made_by}")
    others = f"with {', '.join(relative.other_parents)}" if relative.other_parents else None
    place = None if relative.registry == UNNAMED else relative.registry
    flag = relative.flag and f"[{relative.flag}]"
    return " ".join(filter(None, [*parts, others, flag, place]))


def verify(
    context: typer.Context,
    ref: options.Ref,
    expect: Expect = None,
    replay: Annotated[bool, typer.Option("--replay", help="Also derive it again from its parents.")] = False,
    plugins: options.Plugins = None,
    file: options.File = None,
    tracking_uri: options.TrackingUri = None,
) -> Reply:
    """Read every stored file of a version against what was recorded."""
    found = modelops.verify(**options.arguments(context))
    if found.ok:
        fingerprint = [f"fingerprint: {found.fingerprint}"] if found.fingerprint else []
        return Reply(found, "\n".join([f"ok: {found.ref}", *check_lines(found.checks), *fingerprint]))
    return Reply(
        found, "\n".join([f"failed: {found.ref}", *(f"  {text}" for text in found.problems)]), CheckError.exit_code
    )
