"""The result of an import or a transform, as text."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

from modelops.base.text import counted, number_text, some
from modelops.cli.replies import columns, sections

if TYPE_CHECKING:
    from modelops.checkpoint.findings import Check
    from modelops.engine.ledger import Group
    from modelops.jobs.results import Result

_PARTS_SHOWN = 8
_ACTIONS = ("split", "joined", "rearranged", "renamed", "changed", "added", "dropped", "kept")


def result_text(result: Result, tracking_uri: str | None, verbose: bool) -> str:
    """Summarise a result in a few lines, or show all of it for `verbose` or a dry run."""
    link = _link(result, tracking_uri)
    if verbose or result.status == "planned":
        return _in_full(result, link)
    counts = [f"{int(count):,} {action}" for action in _ACTIONS if (count := result.metrics.get(f"tensors.{action}"))]
    tally = Counter(check.outcome for check in result.checks)
    metrics = [f"{name} {number_text(result.metrics[name])}" for name in result.asked_for]
    facts = {
        "steps": ", ".join(str(step["step"]) for step in result.steps),
        "tensors": ", ".join(counts) if result.status != "unchanged" else "",
        "checks": f"{counted(tally['passed'], 'check')} passed"
        + "".join(f", {tally[outcome]} {outcome}" for outcome in ("accepted", "not run") if tally[outcome]),
        "metrics": some(metrics, 12),
        "alias": result.alias,
        "review": link,
    }
    lines = [_headline(result), *columns((key, value) for key, value in facts.items() if value)]
    return "\n".join([*lines, *sections(("Moved", columns(ledger_rows(g for g in result.ledger if g.parts))))])


def _link(result: Result, tracking_uri: str | None) -> str | None:
    from modelops.registry.client.store import Store
    from modelops.registry.pages.markdown import version_address, version_url

    if result.name is None or result.version is None:
        return None
    if (store := Store.at(tracking_uri)).is_server:
        return version_address(store, result.name, result.version)
    return f"http://127.0.0.1:5000/{version_url(result.name, result.version)} (after `modelops ui`)"


def _in_full(result: Result, link: str | None) -> str:
    facts = {"alias": result.alias, "run": result.run_id, "digest": result.digest, "review": link}
    lines = [_headline(result), *columns((key, value) for key, value in facts.items() if value)]
    lines += sections(
        ("Steps", columns((step["step"], json.dumps(step["params"], ensure_ascii=False)) for step in result.steps)),
        ("Ledger", columns(ledger_rows(result.ledger))),
        ("Checks", check_lines(result.checks)),
        ("Metrics", columns((name, number_text(value)) for name, value in result.metrics.items())),
        ("Notes", [f"  {note}" for note in result.notes]),
    )
    return "\n".join(lines)


def ledger_rows(groups: Iterable[Group]) -> list[tuple[str, str, str]]:
    rows: list[tuple[str, str, str]] = []
    for group in groups:
        paths = group.path if group.parts else " -> ".join(filter(None, [group.origin, group.path]))
        rows.append((group.action, counted(group.count, group.kind), paths))
        rows += [("", "", f"  from {part}" if part.origin else f"  {part}") for part in group.parts[:_PARTS_SHOWN]]
        if len(group.parts) > _PARTS_SHOWN:
            rows.append(("", "", f"  and {len(group.parts) - _PARTS_SHOWN:,} more, which --json lists"))
    return rows


def check_lines(checks: Iterable[Check]) -> list[str]:
    return columns((check.outcome, ": ".join(filter(None, [check.name, check.detail]))) for check in checks)


def with_layout(name: object, layout: str | None) -> str:
    return str(name) if layout in (None, "unknown") else f"{name} ({layout})"


def _headline(result: Result) -> str:
    source = with_layout(result.source, result.source_layout)
    if result.status == "unchanged" and result.output is None:
        return f"unchanged: {source} needs no step"
    target = result.ref or result.output or (f"a new version of {result.name}" if result.name else "a new checkpoint")
    return f"{result.status}: {source} -> {with_layout(target, result.layout)}"
