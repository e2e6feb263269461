"""The lists of children, exports, evaluations and failures on a version's page. MLflow shows no such links itself."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from modelops.base.text import some
from modelops.checkpoint.checkpoint import UNKNOWN
from modelops.records.upgrades import without_parent_figures
from modelops.registry.client import tags
from modelops.registry.client.hook_tags import outcomes
from modelops.registry.client.store import Store
from modelops.registry.client.versions import Version, children_of
from modelops.registry.pages import markdown as md
from modelops.registry.runs import Run, search_runs

_MOST_FAILURES = 5
_REASON_ROOM = 200
_HEADLINE = re.compile(r"^(.{1,1000}?\.) (?:Layout \S+ )?[0-9]+ checks? passed[.,]", re.M)
_MORE = re.compile(r" and ([0-9]+) more$")


@dataclass(frozen=True)
class Section:
    heading: str
    items: Sequence[str]
    """The list's items as Markdown, newest first."""
    more: str
    """Where to find the items that do not fit on the page."""

    def text(self, shown: int) -> str:
        rest = [f"{len(self.items) - shown} more: {self.more}"] if shown < len(self.items) else []
        return "\n".join([f"**{self.heading}**", "", *(f"- {item}" for item in (*self.items[:shown], *rest))])


@dataclass(frozen=True)
class Links:
    """The versions and runs that one version's page lists."""

    children: Sequence[Version]
    runs: Sequence[Run]
    """The runs of exports, evaluations and failed attempts, newest first."""

    @classmethod
    def of(cls, store: Store, version: Version) -> "Links":
        exported = f"tags.`{tags.PARENT_ID}` = '{version.id}' AND tags.`{tags.EXPORT}` != ''"
        conditions = (f"{exported} AND attributes.status = 'FINISHED'", f"tags.`{tags.LISTED}{version.id}` != ''")
        return cls(children_of(store, version), search_runs(store, *conditions, everywhere=True)[::-1])

    def sections(self, version: Version) -> list[Section]:
        def listed_as(kind: str) -> list[Run]:
            return [run for run in self.runs if run.tags.get(tags.LISTED + version.id) == kind]

        made = [(child.created, _child(child)) for child in self.children]
        made += [(run.started, _export(run)) for run in self.runs if tags.EXPORT in run.tags]
        newest_first = [item for _, item in sorted(made, reverse=True)]
        evaluations = [_evaluation(run, index == 0) for index, run in enumerate(listed_as(tags.AN_EVALUATION))]
        failures = _failures(version, listed_as(tags.A_FAILURE))[:_MOST_FAILURES]
        return [
            Section("Made from this version", newest_first, f"see {md.code('modelops lineage')}"),
            Section("Later evaluations", evaluations, "see the experiment"),
            Section("Recent failed attempts", failures, "see the experiment"),
        ]


def _child(child: Version) -> str:
    link, layout = md.version_link(child.name, child.number, child.run_id), child.tags.get(tags.LAYOUT, UNKNOWN.name)
    if headline := _HEADLINE.search(child.description):  # the owner may have written above it
        return f"{link}: {headline[1]}"
    return link if layout == UNKNOWN.name else f"{link}: {md.text(layout)}"


def _export(run: Run) -> str:
    link = md.link(f"{run.tags[tags.EXPORT]} export {run.id[:8]}", md.run_url(run.experiment_id, run.id))
    settings = (
        f"{key} {value}"
        for key, value in sorted(run.params.items())
        if key not in ("export", "model") and "." not in key
    )
    inputs = f" of {_short(run.tags[tags.SUMMARY])}" if run.tags.get(tags.SUMMARY) else ""
    return f"{link}{inputs}, {_date(run)}: {_short(some(settings, 8))}"


def _evaluation(run: Run, is_latest: bool) -> str:
    link = md.link(run.params.get("evaluation", "Evaluation")[:_REASON_ROOM], _report(run))
    item = f"{link}, {_date(run)}: {_summary(run)}"
    if is_latest and (picture := run.tags.get(tags.PICTURE)):
        item += f"\n\n  {md.image('Samples', run.experiment_id, run.id, picture)}"
    return item


def _failures(version: Version, runs: Sequence[Run]) -> list[str]:
    """List the failed attempts on a version, including hook jobs that failed before they had a run."""
    hooks = {rule: outcome for rule, outcome in outcomes(version).items() if outcome.status == "failed"}
    rules = {outcome.run_id: f" by the rule {md.text(rule)}" for rule, outcome in hooks.items()}
    items = [
        f"The rule {md.text(rule)}: {_short(str(outcome.reason))} See {md.code('modelops hooks jobs')}."
        for rule, outcome in hooks.items()
        if outcome.run_id not in [run.id for run in runs]
    ]
    for run in runs:
        link = md.link(run.params.get("steps") or run.params.get("evaluation") or "A job", _report(run))
        items.append(f"{link}{_particulars(run, version)}{rules.get(run.id, '')}, {_date(run)}: {_summary(run)}")
    return items


def _particulars(run: Run, version: Version) -> str:
    """What tells a failed attempt from others like it: the child that was evaluated, or the steps' parameters."""
    if (evaluated := run.params.get("version", version.ref)) != version.ref:
        return f" on {md.text(evaluated)}"
    settings = [
        f"{key.rpartition('.')[2]} {value}"
        for key, value in sorted(run.params.items())
        if "." in key and value not in ("", "[]", "{}", "false")
    ]
    return f" with {_short(', '.join(settings))}" if settings else ""


def _report(run: Run) -> str:
    return md.run_url(run.experiment_id, run.id, "report.md")


def _summary(run: Run) -> str:
    """The run's failures and then its figures, of which only whole ones are shown."""
    summary = run.tags.get(tags.SUMMARY, "")
    if tags.OWN_PARENT in run.tags:
        summary = without_parent_figures(summary)
    if not (tags.EVALUATED in run.tags and run.metrics):
        return _short(summary)
    failures, _, rest = summary.rpartition("; ")
    figures, left_out = _MORE.sub("", rest).split(", "), int(more[1]) if (more := _MORE.search(rest)) else 0
    while len(figures) > 1 and len(", ".join(figures)) > _REASON_ROOM:
        figures, left_out = figures[:-1], left_out + 1
    shown = md.text(", ".join(figures) + f" and {left_out} more" * bool(left_out))
    return f"{_short(failures)}; {shown}" if failures else shown


def _short(text: str) -> str:
    """Markdown for the start of `text`, cut between words."""
    return md.text(textwrap.shorten(text, _REASON_ROOM, placeholder=" …", break_on_hyphens=False))


def _date(run: Run) -> str:
    return datetime.fromtimestamp(run.started // 1000, UTC).strftime("%Y-%m-%d %H:%M UTC")
