"""One attempt at one job. It may be cut short anywhere and made again, and still ends with one result."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

from modelops.core.errors import ModelopsError, StoreError
from modelops.core.refs import VersionRef
from modelops.core.text import without_credentials
from modelops.pipeline.recipes import Recipe
from modelops.pipeline.request import Request, run_request
from modelops.pipeline.resolve import resolve
from modelops.pipeline.source import Source, open_source
from modelops.registry.hook_tags import HookOutcome, outcomes, output_tags, record_outcome
from modelops.registry.own_places import artifact_roots, experiment_location, own_folder
from modelops.registry.store import NotFoundError, Store
from modelops.registry.versions import Version, aliases, children_of, get_version
from modelops.storage.locate import only_within
from registry_hooks.aliases import offer_alias
from registry_hooks.database import Database
from registry_hooks.exports import run_export
from registry_hooks.queue import Task
from registry_hooks.rules import ExportAction, Rule, Rules

_MAX_REASON = 1500

log = logging.getLogger(__name__)


def attempt(store: Store, database: Database, rules: Rules, task: Task) -> HookOutcome:
    """Run the job, and record on its source how it ended. A fault that may pass is returned, but not recorded."""
    rule = rules.by_name.get(task.rule)
    if rule is None:
        hint = "give every process that shares a queue the same rules file."
        return HookOutcome("failed", reason=f"its worker has no rule named '{task.rule}'.", hint=hint, exit_code=2)
    try:
        version = find_version(store, task.name, task.number)
        if version is None or version.id != task.version_id:
            return HookOutcome("skipped", reason="the version no longer exists.")
        if not rule.is_for(version, aliases_on(store, version) if rule.event == "alias" else ()):
            return HookOutcome("skipped", reason="the rule no longer applies.")
        try:
            outcome = replace(_apply(store, database, rules, rule, version), rule_key=rule.key, work_key=rule.work_key)
        except StoreError:
            raise
        except Exception as error:
            outcome = replace(failure(error), rule_key=rule.key)
        if outcome.status != "skipped":
            with suppress(NotFoundError):
                record_outcome(store, version, rule.name, outcome)
        return outcome
    except Exception as error:
        return failure(error)


def report_giving_up(store: Store, task: Task, outcome: HookOutcome) -> None:
    """Show on the source version why the job was given up for now, if the registry can be reached at all."""
    with suppress(ModelopsError):
        version = find_version(store, task.name, task.number)
        if version is not None and version.id == task.version_id:
            record_outcome(store, version, task.rule, outcome)


def failure(error: Exception) -> HookOutcome:
    if not isinstance(error, ModelopsError):
        log.error("a job met a bug", exc_info=error)
        error = ModelopsError(f"{type(error).__name__}: {error}", "this is a bug in modelops or in a plug-in.")
    reason, hint = (text and without_credentials(text)[:_MAX_REASON] for text in (error.message, error.hint))
    return HookOutcome("failed", reason=reason, hint=hint, exit_code=error.exit_code)


def find_version(store: Store, name: str, number: int) -> Version | None:
    try:
        return get_version(store, VersionRef(name, number))
    except NotFoundError:
        return None


def aliases_on(store: Store, version: Version) -> list[str]:
    return [alias for alias, number in aliases(store, version.name).items() if number == version.number]


def wrong_layout(store: Store, rules: Rules, rule: Rule, version: Version) -> str | None:
    """Why the rule is not for this version after all, which only its file can tell."""
    if rule.layout is None:
        return None
    with _open(store, rule, version, _readable(store, rules, version)) as source:
        return _mismatch(rule, source)


def _apply(store: Store, database: Database, rules: Rules, rule: Rule, version: Version) -> HookOutcome:
    if isinstance(rule.action, ExportAction):
        return _export(store, rules, rule, rule.action, version)
    children = children_of(store, version)
    if deleted := _deleted_result(rule, version, children):
        return deleted
    outcome, result = _transform(store, rules, rule, rule.action, version, children)
    if result is not None and rule.alias is not None:
        holder = offer_alias(store, database, result, rule.alias)
        if holder.id != result.id:
            return replace(outcome, reason=f"'{rule.alias}' stays on {holder.ref}, whose source is newer.")
    return outcome


def _export(store: Store, rules: Rules, rule: Rule, export: ExportAction, version: Version) -> HookOutcome:
    if reason := wrong_layout(store, rules, rule, version):
        return HookOutcome("skipped", reason=reason)
    readable = _readable(store, rules, version)
    with only_within(readable):
        resolve(store, version)
    with only_within([*readable, experiment_location(store)]):
        return run_export(store, export, version, rule.file)


def _transform(
    store: Store, rules: Rules, rule: Rule, recipe: Recipe, version: Version, children: list[Version]
) -> tuple[HookOutcome, Version | None]:
    readable = _readable(store, rules, version)
    name, tags = rule.destination_for(version.name), output_tags(version, rule.name)
    with _open(store, rule, version, readable) as source:
        if reason := _mismatch(rule, source):
            return HookOutcome("skipped", reason=reason), None
        # The result is read back, whether it is new or an earlier one is reused.
        results = [experiment_location(store), *filter(None, (own_folder(store, child) for child in children))]
        with only_within([*readable, *results]):
            done = run_request(store, source, Request(recipe, name=name, validation=rule.validation, tags=tags))
    if done.version is None:
        return HookOutcome("unchanged", reason=f"it needs no change, so nothing was registered as {name}."), None
    result = get_version(store, VersionRef(name, done.version))
    assert done.status in ("created", "reused", "unchanged")
    return HookOutcome(done.status, result.ref, done.run_id, result_id=result.id), result


def _deleted_result(rule: Rule, version: Version, children: list[Version]) -> HookOutcome | None:
    """Whoever deleted a result meant it, even if the rule has since been renamed or given another gate."""
    living = {version.id, *(child.id for child in children)}
    for earlier in outcomes(version).values():
        if earlier.work_key == rule.work_key and earlier.result_id not in (None, *living):
            reason = f"its result, {earlier.result}, was deleted; `modelops transform` can make it again."
            return HookOutcome("deleted", earlier.result, reason=reason, result_id=earlier.result_id)
    return None


def _mismatch(rule: Rule, source: Source) -> str | None:
    return None if rule.layout is None or rule.layout == source.layout else f"its layout is {source.layout}."


def _readable(store: Store, rules: Rules, version: Version) -> list[str]:
    return [*rules.allow_sources, *artifact_roots(store), *filter(None, [own_folder(store, version)])]


@contextmanager
def _open(store: Store, rule: Rule, version: Version, readable: list[str]) -> Iterator[Source]:
    """A source stays within the places that were allowed when it was opened."""
    # An export's `file` is its data, and not the checkpoint.
    file = None if isinstance(rule.action, ExportAction) else rule.file
    with ExitStack() as stack:
        with only_within(readable):
            source = stack.enter_context(open_source(store, version, file, rule.drop_unknown))
        yield source
