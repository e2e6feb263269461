"""What a reviewer reads: a version's description, and its run's report and ledger."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence

from modelops.base.refs import VersionRef, parse_ref
from modelops.base.text import counted, number_text, some, without_credentials
from modelops.checkpoint.checkpoint import UNKNOWN
from modelops.checkpoint.findings import (
    Check,
    Finding,
    Picture,
    checks_in,
    failures_in,
    metrics_in,
    notes_in,
    pictures_in,
)
from modelops.engine.ledger import Group, Ledger
from modelops.engine.parent_parameters import origin_prefix
from modelops.records.lineage import Ancestor, Record
from modelops.registry.client.servers import is_http
from modelops.registry.client.versions import Version
from modelops.registry.pages import markdown as md
from modelops.registry.pages.family_tree import ancestry_svg
from modelops.registry.runs import Run

_DESCRIPTION_ROOM = 3400
"""How long a new description may be. MLflow's column holds 5,000 characters, and lists are added to it later."""
_MARKS = {"passed": "✓ passed", "failed": "✗ **failed**", "accepted": "⚠ **accepted**", "not run": "○ not run"}


def summary(record: Record) -> str:
    """Plain text that starts with what was done, because the list of versions shows 30 characters of it, unrendered."""
    tally = Counter(check.outcome for check in record.checks)
    if tally["failed"]:
        return f"No version was made: {counted(tally['failed'], 'check')} failed."
    done = record.headline if len(record.headline) <= 160 else f"{record.headline[:159]}…"
    is_news = record.layout != UNKNOWN.name and record.layout not in done
    skipped = "".join(f", {tally[outcome]} {outcome}" for outcome in ("accepted", "not run") if tally[outcome])
    return f"{done}. {f'Layout {record.layout}. ' * is_news}{counted(tally['passed'], 'check')} passed{skipped}."


def failure_text(failures: Sequence[Check]) -> str:
    return some(f"failed: {check.name}: {check.detail.partition(chr(10))[0]}" for check in failures)


def run_note(record: Record, run: Run) -> str:
    """The run's description, kept to two lines because the UI folds a longer one away."""
    report = md.link("Report", md.run_url(run.experiment_id, run.id, "report.md"))
    return f"{md.text(summary(record))}\n\n**Parent:** {_parents(record, 4)} · {report}"


def description(record: Record, run: Run, pictures: Sequence[Picture]) -> str:
    head = [f"{run_note(record, run)} · {md.link('Run', md.run_url(run.experiment_id, run.id))}"]
    head += _kept_classes(record.kept_classes, 8)
    head.append(md.image("Ancestry", run.experiment_id, run.id, "ancestry.svg"))
    head += [md.image(picture.caption, run.experiment_id, run.id, picture.file_name) for picture in pictures[:2]]
    checks = [(_MARKS[check.outcome], md.text(check.name)) for check in _worst_first(record.checks)]
    metrics = _metric_rows(record.metrics, record.metrics_shown_as)
    remarks = [f"**Warning:** {md.text(text)}" for text in record.warnings] + list(map(md.text, record.notes))
    for shown in range(longest := max(len(checks), len(metrics), len(remarks)), -1, -1):
        tables = [md.table(("Result", "Check"), checks[:shown], padded=True)]
        tables.append(md.table(("Metric", "Value"), metrics[:shown], padded=True))
        page = "\n\n".join([*head, *remarks[:shown], *tables, *["The report has the rest."] * (shown < longest)])
        if len(page) <= _DESCRIPTION_ROOM:
            return page
    return md.text(summary(record))[:_DESCRIPTION_ROOM]


def run_files(record: Record, ledger: Ledger | None, run: Run, pictures: Sequence[Picture]) -> dict[str, bytes]:
    files = {"report.md": report(record, ledger, run, pictures, None).encode(), "lineage.json": record.to_json()}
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


def report(record: Record, ledger: Ledger | None, run: Run, pictures: Sequence[Picture], made: Version | None) -> str:
    own = f"Version: {md.link(made.ref, md.version_url(made.name, made.number))}. " if made else ""
    parts = [
        f"# {md.text(made.ref if made else record.name)}: {md.text(record.made_by)}",
        f"{md.text(summary(record))} {own}Parent: {_parents(record, len(record.lines))}.",
        *_kept_classes(record.kept_classes, len(record.kept_classes)),
        *(f"**Warning:** {md.text(text)}" for text in record.warnings),
        *map(md.text, record.notes),
        *_checks(record.checks),
    ]
    if ledger is not None:
        # The UI gives every column the same width, and paths need the room.
        groups = (
            (f"**{group.action}** {counted(group.count, group.kind)}{_origins(group)}", md.code(group.path))
            for group in ledger.overview
        )
        # A link to another file of the same run does nothing in the UI, so this one downloads it.
        full = md.link("ledger.json", md.download_url(run.id, "ledger.json"))
        parts += ["## Ledger", md.table(("What", "Path"), groups)]
        parts.append(f"{md.code('#')} stands for a number. Every entry is in {full}, which the list of files opens.")
        parts += (
            f"An origin that starts with {md.code(origin_prefix(number))} is in {_ancestor(line.parent, record)}."
            for number, line in enumerate(record.other_parents, 1)
        )
    parts += _metrics(record.metrics, record.metrics_shown_as)
    parts += _pictures(pictures, run)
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


def _origins(group: Group) -> str:
    origins = [str(part) for part in group.parts] or [group.origin]
    return f" from {some(map(md.code, origins), 16)}" if any(origins) else ""


def evaluation_note(version: Version, checks: Sequence[Check], run: Run) -> str:
    link = md.link("Report", md.run_url(run.experiment_id, run.id, "report.md"))
    verdict = f"{counted(len(failures_in(checks)), 'check')} failed" if failures_in(checks) else "Passed"
    return f"{verdict}. **Version:** {md.version_link(version.name, version.number, version.run_id)} · {link}"


def evaluation_report(version: Version, what: str, findings: Sequence[Finding], run: Run) -> str:
    parts = [
        f"# {md.text(version.ref)}: {md.text(what)}",
        f"A later evaluation of {md.version_link(version.name, version.number, version.run_id)}.",
        *(f"**Warning:** {md.text(text)}" for text in notes_in(findings, warnings=True)),
        *map(md.text, notes_in(findings, warnings=False)),
        *_checks(checks_in(findings)),
        *_metrics(metrics_in(findings), {}),
        *_pictures(pictures_in(findings), run),
    ]
    return "\n\n".join(parts) + "\n"


def _pictures(pictures: Sequence[Picture], run: Run) -> list[str]:
    """The viewer of reports shows an image only at a full address, which only a server has. A link always works."""
    parts, server = [], run.store.tracking_uri
    for picture in pictures:
        parts.append(f"## {md.text(picture.caption)}")
        if is_http(server):
            root = f"{without_credentials(server).rstrip('/')}/"
            parts.append(md.image(picture.caption, run.experiment_id, run.id, picture.file_name, root))
        link = md.link(picture.file_name, md.download_url(run.id, picture.file_name))
        parts.append(f"The picture is {link}, which the list of files opens.")
    return parts


def _checks(checks: Sequence[Check]) -> list[str]:
    """The report's Checks section.

    Each detail's first line goes in the table, and the rest (a traceback, say) below.
    """
    details = [(check, *check.detail.partition("\n")[::2]) for check in _worst_first(checks)]
    rows = ((f"{_MARKS[check.outcome]}: {md.text(check.name)}", md.text(first)) for check, first, _ in details)
    longer = (f"**{md.text(check.name)}**\n\n{md.block(rest)}" for check, _, rest in details if rest)
    return ["## Checks", md.table(("Check", "Detail"), rows), *longer]


def _metric_rows(metrics: Mapping[str, float], shown_as: Mapping[str, str]) -> list[tuple[str, str]]:
    return [
        (md.text(name), md.text(shown_as[name]) if name in shown_as else number_text(value))
        for name, value in metrics.items()
    ]


def _metrics(metrics: Mapping[str, float], shown_as: Mapping[str, str]) -> list[str]:
    rows = _metric_rows(metrics, shown_as)
    return ["## Metrics", md.table(("Metric", "Value"), rows)] if rows else []


def _parents(record: Record, limit: int) -> str:
    others = [_ancestor(line.parent, record) for line in record.other_parents]
    return _ancestor(record.parent, record) + (f", with {some(others, limit)}" if others else "")


def _kept_classes(names: Sequence[str], limit: int) -> list[str]:
    return [f"**Kept classes,** which torch.load will run: {some(map(md.code, names), limit)}"] if names else []


def _worst_first(checks: Sequence[Check]) -> list[Check]:
    return sorted(checks, key=lambda check: (check.outcome != "failed", check.outcome != "accepted"))


def _ancestor(ancestor: Ancestor, record: Record) -> str:
    if ancestor.registry:  # a link would lead to this registry's version of the same ref
        return f"{md.code(ancestor.ref)} in another registry, {md.code(ancestor.registry)}"
    if ancestor.version_id and isinstance(ref := parse_ref(ancestor.ref), VersionRef) and isinstance(ref.selector, int):
        return md.version_link(ref.name, ref.selector, record.parent_runs.get(ancestor.version_id))
    return md.code(ancestor.ref if len(ancestor.ref) < 200 else f"…{ancestor.ref[-200:]}")
