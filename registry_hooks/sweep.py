"""Deciding which jobs are due. Events and sweeps share this, so a lost event changes only when a job runs."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache

from modelops.base.errors import ModelopsError, PermanentError
from modelops.registry.client.failures import NotFoundError
from modelops.registry.client.hook_tags import HookOutcome, outcomes
from modelops.registry.client.store import Store
from modelops.registry.client.versions import Version, aliases, search_versions
from registry_hooks.queue import JobQueue, QueuedJob, Task
from registry_hooks.rules import Rule

_DAY_MS = 24 * 3600 * 1000


@dataclass
class Survey:
    """Where each rule stands with each version that it is for."""

    due: list[tuple[Rule, Version]] = field(default_factory=list)
    under_way: list[Task] = field(default_factory=list)
    settled: list[tuple[Task, HookOutcome]] = field(default_factory=list)
    earlier_jobs: dict[str, QueuedJob] = field(default_factory=dict)

    def queue_due_jobs(self, queue: JobQueue) -> None:
        tasks = [Task.of(rule.name, version) for rule, version in self.due]
        queue.add_jobs([task for task in tasks if task.id not in self.earlier_jobs])
        queue.run_again(self.earlier_jobs[task.id] for task in tasks if task.id in self.earlier_jobs)


def all_versions(store: Store) -> list[Version]:
    """Every version, oldest first, so that results are numbered in roughly their sources' order."""
    return sorted(search_versions(store), key=lambda version: version.created)


def survey(
    store: Store, queue: JobQueue | None, rules: Iterable[Rule], versions: Sequence[Version], *, patient: bool = False
) -> Survey:
    """Sort each matching rule and version into due, under way or settled, without opening any file.

    If `patient`, a job that keeps meeting transient errors waits longer each time before it is due again.
    """
    found, unsettled = Survey(), []
    for rule, version in _matches(store, list(rules), versions):
        # The version's own record comes first, because it outlasts the queue.
        outcome = outcomes(version).get(rule.name)
        if outcome is not None and outcome.rule_key == rule.key:
            found.settled.append((Task.of(rule.name, version), outcome))
        else:
            unsettled.append((Task.of(rule.name, version), rule, version))
    if queue is not None:
        found.earlier_jobs = {job.task.id: job for job in queue.jobs([task.id for task, _, _ in unsettled])}
    for task, rule, version in unsettled:
        job = found.earlier_jobs.get(task.id)
        if job is not None and job.outcome is None:
            found.under_way.append(task)
        elif job is not None and job.outcome is not None and _stands(job, job.outcome, rule, patient):
            found.settled.append((task, job.outcome))
        else:
            found.due.append((rule, version))
    return found


def _matches(store: Store, rules: Sequence[Rule], versions: Sequence[Version]) -> list[tuple[Rule, Version]]:
    @cache
    def holders(name: str) -> dict[str, int]:
        try:
            return aliases(store, name)
        except (NotFoundError, PermanentError):  # deleted or hidden since the search
            return {}

    def held(rule: Rule, version: Version) -> list[str]:
        if rule.event != "alias" or not rule.is_for_model(version.name):
            return []
        return [alias for alias, number in holders(version.name).items() if number == version.number]

    return [(rule, version) for version in versions for rule in rules if rule.is_for(version, held(rule, version))]


def _stands(job: QueuedJob, outcome: HookOutcome, rule: Rule, patient: bool) -> bool:
    if outcome.retryable and patient:
        finished = job.finished or job.created
        return time.time() * 1000 - finished < min(finished - job.created, _DAY_MS)
    # A job that killed its workers, or was refused before it could look at its rule, waits for `hooks retry`.
    waits = outcome.exit_code in (ModelopsError.exit_code, PermanentError.exit_code) and not outcome.retryable
    return outcome.rule_key == rule.key or (outcome.rule_key is None and waits)
