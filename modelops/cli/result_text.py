"""The result of an import or a transform, as text."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import TYPE_CHECKING

from modelops.cli.replies import columns, sections
from modelops.core.text import counted, number_text

if TYPE_CHECKING:
    from modelops.core.findings import Check
    from modelops.core.ledger import Group
    from modelops.pipeline.results import Result


def result_text(result: Result) -> str:
    facts = {"alias": result.alias, "run": result.run_id, "digest": result.digest}
    lines = [_headline(result), *columns((key, value) for key, value in facts.items() if value)]
    lines += sections(
        ("Steps", columns((step["step"], json.dumps(step["params"], ensure_ascii=False)) for step in result.steps)),
        ("Ledger", ledger_lines(result.ledger)),
        ("Checks", check_lines(result.checks)),
        ("Metrics", columns((name, number_text(value)) for name, value in result.metrics.items())),
        ("Notes", [f"  {note}" for note in result.notes]),
    )
    return "\n".join(lines)


def ledger_lines(groups: Iterable[Group]) -> list[str]:
    return columns(
        (group.action, counted(group.count, group.kind), " -> ".join(filter(None, [group.origin, group.path])))
        for group in groups
    )


def check_lines(checks: Iterable[Check]) -> list[str]:
    return columns((check.outcome, ": ".join(filter(None, [check.name, check.detail]))) for check in checks)


def _headline(result: Result) -> str:
    source = f"{result.source} ({result.source_layout})"
    if result.status == "unchanged" and result.output is None:
        return f"unchanged: {source} needs no step"
    target = result.ref or result.output or (f"a new version of {result.name}" if result.name else "a new checkpoint")
    return f"{result.status}: {source} -> {target} ({result.layout})"
