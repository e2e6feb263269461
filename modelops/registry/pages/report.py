"""What a reviewer reads: a version's description, and its run's report and ledger."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import zip_longest

from modelops.core.findings import Check, Picture
from modelops.core.ledger import Ledger
from modelops.core.parents import origin_prefix
from modelops.core.record import Ancestor, Record
from modelops.core.refs import VersionRef, parse_ref
from modelops.core.text import counted, number_text, some
from modelops.registry.pages import markdown as md
from modelops.registry.pages.ancestry import ancestry_svg
from modelops.registry.runs import Run
from modelops.registry.versions import Version

_DESCRIPTION_ROOM = 3600
"""The column holds 5,000 characters, and the list of children is added later."""
_MARKS = {"passed": "✓ passed", "failed": "✗ **failed**", "not run": "○ not run"}


def summary(record: Record) -> str:
    """One plain sentence, because the list of versions shows the start of a description unrendered."""
    if record.operation == "import":
        action = f"Imported unchanged, as {record.layout}."
    elif record.parent.layout == record.layout:
        action = f"Edited by {record.made_by} ({record.layout})."
    else:
        action = f"Converted from {record.parent.layout} to {record.layout} by {record.made_by}."
    tally = Counter(check.outcome for check in record.checks)
    if tally["failed"]:
        return f"No version was made: {counted(tally['failed'], 'check')} failed."
    skipped = f", {tally['not run']} not run" if tally["not run"] else ""
    return f"{action} {counted(tally['passed'], 'check')} passed{skipped}."


def run_note(record: Record, run: Run) -> str:
    """Two lines, since the UI folds a longer note away."""
    report = md.link("Report", md.run_url(run.experiment_id, run.id, "report.md"))
    return f"{md.text(summary(record))}\n\n**Parent:** {_parents(record, 4)} · {report}"


def description(record: Record, run: Run, pictures: Sequence[Picture]) -> str:
    head = [f"{run_note(record, run)} · {md.link('Run', md.run_url(run.experiment_id, run.id))}"]
    head += _kept_classes(record.kept_classes, 8)
    head.append(md.image("Ancestry", run.id, "ancestry.svg"))
    head += [md.image(picture.caption, run.id, picture.file_name) for picture in pictures[:2]]
    checks = [(md.text(check.name), _MARKS[check.outcome]) for check in _worst_first(record.checks)]
    metrics = [(md.text(name), number_text(value)) for name, value in record.metrics.items()]
    remarks = [f"**Warning:** {md.text(text)}" for text in record.warnings] + list(map(md.text, record.notes))
    rows = [(*check, *metric) for check, metric in zip_longest(checks, metrics, fillvalue=("", ""))]
    for shown in range(max(len(rows), len(remarks)), -1, -1):
        table = md.table(("Check", "Result", "Metric", "Value"), rows[:shown], padded=True)
        more = ["The report has the rest."] if shown < max(len(rows), len(remarks)) else []
        page = "\n\n".join([*head, *remarks[:shown], table, *more])
        if len(page) <= _DESCRIPTION_ROOM:
            return page
    return md.text(summary(record))[:_DESCRIPTION_ROOM]


def run_files(record: Record, ledger: Ledger | None, run: Run, pictures: Sequence[Picture]) -> dict[str, bytes]:
    files = {"report.md": _report(record, ledger, run, pictures).encode(), "lineage.json": record.to_json()}
    if not record.failures:
        files["ancestry.svg"] = ancestry_svg(record)
    if ledger is not None:
        rows = [(row.kind, row.action, row.path, ", ".join(row.origins), row.detail) for row in ledger.entries]
        files["ledger.json"] = json.dumps(
            {"columns": ["kind", "action", "path", "from", "detail"], "data": rows}
        ).encode()
    if record.recipe is not None:
        files["recipe.yaml"] = record.recipe.encode()
    files |= {f"plugins/{code.name}": code.text.encode() for code in record.plugins if code.text}
    return files | {picture.file_name: picture.png for picture in pictures}


def _report(record: Record, ledger: Ledger | None, run: Run, pictures: Sequence[Picture]) -> str:
    parts = [
        f"# {md.text(record.name)}: {md.text(record.made_by)}",
        f"{md.text(summary(record))} Parent: {_parents(record, len(record.lines))}.",
        *_kept_classes(record.kept_classes, len(record.kept_classes)),
        *(f"**Warning:** {md.text(text)}" for text in record.warnings),
        *map(md.text, record.notes),
        *_checks(record.checks),
    ]
    if ledger is not None:
        # The UI gives every column the same width, and paths need the room.
        groups = (
            (
                f"**{group.action}** {counted(group.count, group.kind)}"
                + (group.origin and f" from {md.code(group.origin)}"),
                md.code(group.path),
            )
            for group in ledger.groups()
        )
        full = md.link("ledger.json", md.run_url(run.experiment_id, run.id, "ledger.json"))
        parts += ["## Ledger", md.table(("What", "Path"), groups)]
        parts.append(f"{md.code('#')} stands for a number. Every entry is in {full}.")
        parts += (
            f"An origin that starts with {md.code(origin_prefix(number))} is in {_ancestor(line.parent)}."
            for number, line in enumerate(record.other_parents, 1)
        )
    parts += _metrics(record.metrics)
    for picture in pictures:
        parts += [f"## {md.text(picture.caption)}", md.image(picture.caption, run.id, picture.file_name)]
    if record.steps:
        steps = (
            (md.text(step["step"]), str(step["revision"]), md.code(json.dumps(step["params"], ensure_ascii=False)))
            for step in record.steps
        )
        parts += ["## Steps", md.table(("Step", "Revision", "Parameters"), steps)]
    facts = {**record.provenance, "parent digest": record.parent.digest, "digest": record.digest, "job": record.job}
    facts |= {f"SHA-256 of {md.text(code.name)}": code.sha256 for code in record.plugins}
    parts += ["## Provenance", md.table(("Fact", "Value"), ((key, md.code(v)) for key, v in facts.items() if v))]
    return "\n\n".join(parts) + "\n"


def evaluation_report(
    version: Version, what: str, checks: Sequence[Check], metrics: Mapping[str, float], notes: Sequence[str]
) -> str:
    link = md.link(version.ref, md.version_url(version.name, version.number))
    parts = [f"# {md.text(version.ref)}: {md.text(what)}", f"A measurement of {link}.", *map(md.text, notes)]
    return "\n\n".join([*parts, *_checks(checks), *_metrics(metrics)]) + "\n"


def _checks(checks: Sequence[Check]) -> list[str]:
    """A detail's first line goes in the table, and the rest, such as a traceback, below it."""
    details = [(check, *check.detail.partition("\n")[::2]) for check in _worst_first(checks)]
    rows = ((f"{_MARKS[check.outcome]}: {md.text(check.name)}", md.text(first)) for check, first, _ in details)
    longer = (f"**{md.text(check.name)}**\n\n{md.block(rest)}" for check, _, rest in details if rest)
    return ["## Checks", md.table(("Check", "Detail"), rows), *longer]


def _metrics(metrics: Mapping[str, float]) -> list[str]:
    rows = [(md.text(name), number_text(value)) for name, value in metrics.items()]
    return ["## Metrics", md.table(("Metric", "Value"), rows)] if rows else []


def _parents(record: Record, limit: int) -> str:
    others = [_ancestor(line.parent) for line in record.other_parents]
    return _ancestor(record.parent) + (f", with {some(others, limit)}" if others else "")


def _kept_classes(names: Sequence[str], limit: int) -> list[str]:
    return [f"**Kept classes,** which torch.load will run: {some(map(md.code, names), limit)}"] if names else []


def _worst_first(checks: Sequence[Check]) -> list[Check]:
    return sorted(checks, key=lambda check: check.outcome != "failed")


def _ancestor(ancestor: Ancestor) -> str:
    if ancestor.version_id and isinstance(ref := parse_ref(ancestor.ref), VersionRef) and isinstance(ref.selector, int):
        return md.link(ancestor.ref, md.version_url(ref.name, ref.selector))
    return md.code(ancestor.ref if len(ancestor.ref) < 200 else f"…{ancestor.ref[-200:]}")
