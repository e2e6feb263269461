"""One attempt at one job. It may be cut short anywhere and made again, and still ends with one result."""

import logging
from contextlib import suppress
from dataclasses import replace
from functools import partial

from modelops.base.errors import CheckError, InputError, ModelopsError, PermanentError, StoreError
from modelops.base.refs import VersionRef, parse_ref
from modelops.base.text import without_credentials
from modelops.jobs.source.other_parents import read_fit
from modelops.jobs.source.resolve import resolve
from modelops.jobs.source.source import Source, open_source
from modelops.jobs.transform import run_transform
from modelops.registry.artifacts.own_places import artifact_roots, fenced_to_source, widened_to_results
from modelops.registry.client.failures import NotFoundError
from modelops.registry.client.hook_tags import HookOutcome, outcomes, record_outcome
from modelops.registry.client.store import Store
from modelops.registry.client.versions import Version, aliases, children_of, find_version, get_version
from modelops.registry.publish.attempts import refresh_pages
from registry_hooks.exports import ExportAction, run_export
from registry_hooks.queue import Task
from registry_hooks.rules import VERSION, Rule, Rules

_MAX_REASON = 1500

log = logging.getLogger(__name__)


def attempt(store: Store, rules: Rules, task: Task) -> HookOutcome:
    """Run the job, and record on its source how it ended. A transient error is returned, but not recorded."""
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
            outcome = replace(_apply(store, rules, rule, version), rule_key=rule.key, work_key=rule.work_key)
        except Exception as error:
            if isinstance(error, StoreError) and error.retryable:
                raise
            outcome = replace(failure(error), rule_key=rule.key)
        if outcome.status != "skipped":
            with suppress(NotFoundError, PermanentError):  # where the source cannot be tagged, the queue alone knows
                _record(store, version, rule.name, outcome)
        return outcome
    except Exception as error:
        return failure(error)


def report_giving_up(store: Store, task: Task, outcome: HookOutcome) -> None:
    """Show on the source version why the job was given up for now, if the registry can be reached at all."""
    with suppress(ModelopsError):
        version = find_version(store, task.name, task.number)
        if version is not None and version.id == task.version_id:
            _record(store, version, task.rule, outcome)


def _record(store: Store, version: Version, rule: str, outcome: HookOutcome) -> None:
    """Tag the version with the rule's outcome, and refresh its page, which lists failed rules and living children."""
    earlier = outcomes(version).get(rule)
    record_outcome(store, version, rule, outcome)
    if {"failed", "deleted"} & {outcome.status, earlier and earlier.status}:
        refresh_pages(store, [version])


def failure(error: Exception) -> HookOutcome:
    if not isinstance(error, ModelopsError):
        log.error("a job met a bug", exc_info=error)
        error = ModelopsError(f"{type(error).__name__}: {error}", "this is a bug in modelops or in a plug-in.")
    reason, hint = (text and without_credentials(text)[:_MAX_REASON] for text in (error.message, error.hint))
    permanent = isinstance(error, StoreError) and not error.retryable
    run_id = error.run_id if isinstance(error, CheckError) else None
    return HookOutcome("failed", None, run_id, reason, hint, error.exit_code, permanent=permanent)


def aliases_on(store: Store, version: Version) -> list[str]:
    return [alias for alias, number in aliases(store, version.name).items() if number == version.number]


def wrong_layout(store: Store, rules: Rules, rule: Rule, version: Version) -> str | None:
    """Why the version's layout, which only its file can tell, does not match the rule. None if it matches."""
    if rule.layout is None:
        return None
    # An export's `file` is its data, and not the checkpoint.
    file = None if rule.export or rule.has_other_base else rule.file
    reading = fenced_to_source(store, version, rules.allow_sources)
    with open_source(reading, version, file, rule.drop_unknown, rule.keep_classes) as source:
        return _mismatch(rule, source)


def _apply(store: Store, rules: Rules, rule: Rule, version: Version) -> HookOutcome:
    if rule.export is not None:
        return _export(store, rules, rule, rule.export, version)
    return _deleted_result(store, rule, version) or _transform(store, rules, rule, version)


def _export(store: Store, rules: Rules, rule: Rule, export: ExportAction, version: Version) -> HookOutcome:
    if reason := wrong_layout(store, rules, rule, version):
        return HookOutcome("skipped", reason=reason)
    reading = fenced_to_source(store, version, rules.allow_sources)
    resolve(reading, version)  # the wider fence is for the result alone
    return run_export(reading, export, version, rule.file)


def _transform(store: Store, rules: Rules, rule: Rule, version: Version) -> HookOutcome:
    locate = partial(_locate, store, rules, rule, version)
    reading, base = locate(rule.base or VERSION)
    spec = rule.call_for(version)
    with open_source(reading, base, rule.file, rule.drop_unknown, rule.keep_classes, "use") as source:
        if reason := wrong_layout(store, rules, rule, version) if rule.has_other_base else _mismatch(rule, source):
            return HookOutcome("skipped", reason=reason)
        fit = None
        if rule.fits is not None:  # none of it ends up in a result, so the rule may name any local file
            fit = read_fit(store, path) if (path := rule.path(rule.fits)) else read_fit(*locate(rule.fits))
        done = run_transform(widened_to_results(reading), source, spec, locate, fit)
    warnings = tuple(done.warnings)
    if done.version is None:
        reason = f"it needs no change, so nothing was registered as {spec.name}."
        return HookOutcome("unchanged", reason=reason, warnings=warnings)
    result = find_version(store, str(done.name), done.version)
    if result is None:
        raise InputError(f"{done.ref} was deleted as soon as it was made.")
    assert done.status in ("created", "reused", "unchanged")
    return HookOutcome(done.status, result.ref, done.run_id, done.alias_left, result_id=result.id, warnings=warnings)


def _locate(store: Store, rules: Rules, rule: Rule, trigger: Version, ref: str) -> tuple[Store, str | Version]:
    """Resolve a rule's ref, and return it with the fenced store to read it through.

    Each version gets a fence of its own, since whoever registered it chose where it points.
    """
    parsed = trigger if ref == VERSION else parse_ref(ref)
    if isinstance(parsed, Version | VersionRef):
        version = parsed if isinstance(parsed, Version) else get_version(store, parsed)
        return fenced_to_source(store, version, rules.allow_sources), version
    return store.within([*rules.allow_sources, *artifact_roots(store)]), rule.path(ref) or ref


def _deleted_result(store: Store, rule: Rule, version: Version) -> HookOutcome | None:
    """A `deleted` outcome if this work's earlier result has been deleted, else None.

    The deletion is taken as deliberate, even if the rule has since been renamed or given another gate.
    """
    results = [each for each in outcomes(version).values() if each.work_key == rule.work_key and each.result_id]
    if not results:
        return None
    living = {version.id, *(child.id for child in children_of(store, version))}
    for earlier in results:
        if earlier.result_id not in living:
            reason = f"its result, {earlier.result}, was deleted; `modelops transform` can make it again."
            return HookOutcome("deleted", earlier.result, reason=reason, result_id=earlier.result_id)
    return None


def _mismatch(rule: Rule, source: Source) -> str | None:
    layout = rule.layout and source.knowing(rule.plugins.catalogue).layout
    return None if rule.layout is None or rule.layout == layout else f"its layout is {layout}."
