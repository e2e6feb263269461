"""The result of an import or a transform, as text."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

from modelops.cli.replies import columns, sections
from modelops.core.text import counted, number_text

if TYPE_CHECKING:
    from modelops.operations.results import Result


def result_text(result: Result) -> str:
    steps = ((step["step"], json.dumps(step["params"], ensure_ascii=False)) for step in result.steps)
    ledger = (
        (
            group.action,
            counted(group.count, group.kind),
            f"{group.origin} -> {group.path}" if group.origin else group.path,
        )
        for group in result.ledger
    )
    facts = {"alias": result.alias, "run": result.run_id, "digest": result.digest}
    lines = [_headline(result), *columns((key, value) for key, value in facts.items() if value)]
    lines += sections(
        ("Steps", columns(steps)),
        ("Ledger", columns(ledger)),
        (
            "Checks",
            columns((check.outcome, check.name + (check.detail and f": {check.detail}")) for check in result.checks),
        ),
        ("Metrics", columns((name, number_text(value)) for name, value in result.metrics.items())),
        ("Notes", [f"  {note}" for note in result.notes]),
    )
    return "\n".join(lines)


def _headline(result: Result) -> str:
    source = f"{result.source} ({result.source_layout})"
    if result.status == "unchanged" and result.output is None:
        return f"unchanged: {source} needs no step"
    target = result.ref or result.output or (f"a new version of {result.name}" if result.name else "a new checkpoint")
    return f"{result.status}: {source} -> {target} ({result.layout})"
