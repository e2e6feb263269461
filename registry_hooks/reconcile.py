"""`modelops hooks reconcile`: apply the rules to the versions that already exist."""

import time
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from modelops.base.errors import ModelopsError
from modelops.base.progress import track
from modelops.base.text import counted
from modelops.registry.client.hook_tags import HookOutcome
from modelops.registry.client.store import Store
from registry_hooks import jobs
from registry_hooks.listing import JobInfo
from registry_hooks.queue import JobQueue, QueuedJob, Task
from registry_hooks.rules import Rules
from registry_hooks.sweep import Survey, all_versions, survey
from registry_hooks.worker import Worker

_POLL_SECONDS = 0.2


@dataclass(frozen=True, kw_only=True)
class Summary:
    versions: int
    """How many versions the registry has."""
    settled: int
    """How many pairs of a rule and a version had been dealt with before."""
    counts: dict[str, int]
    """How many of `jobs` are in each state."""
    jobs: Sequence[JobInfo]
    warnings: Sequence[str]


def reconcile(
    store: Store, queue: JobQueue, rules: Rules, *, dry_run: bool, wait: bool, concurrency: int | None = None
) -> Summary:
    versions = all_versions(store)
    if not dry_run:
        queue.database.create()
    found = survey(store, queue if queue.database.exists else None, rules.by_name.values(), versions)
    if dry_run:
        listed = _dry_run(store, rules, found)
    elif wait:
        listed = _work_through(Worker(store, queue, rules), found, concurrency)
    else:
        found.queue_due_jobs(queue)
        tasks = [*found.under_way, *(Task.of(rule.name, version) for rule, version in found.due)]
        listed = [JobInfo.of(job) for job in queue.jobs([task.id for task in tasks])]
    failed = sum(outcome.status == "failed" for _, outcome in found.settled)
    warning = f"{counted(failed, 'job')} failed earlier: see `modelops hooks jobs`, and use `modelops hooks retry`."
    return Summary(
        versions=len(versions),
        settled=len(found.settled),
        counts=dict(Counter(job.state for job in listed)),
        jobs=listed,
        warnings=[warning] if failed else [],
    )


def _dry_run(store: Store, rules: Rules, found: Survey) -> list[JobInfo]:
    listed = [JobInfo.of(found.earlier_jobs[task.id]) for task in found.under_way]
    with track("Reading layouts", len(found.due), "items") as advance:
        for rule, version in found.due:
            try:
                reason = jobs.wrong_layout(store, rules, rule, version)
                outcome = None if reason is None else HookOutcome("skipped", reason=reason)
            except ModelopsError as error:
                outcome = jobs.failure(error)
            listed.append(JobInfo.foreseen(Task.of(rule.name, version), outcome))
            advance(1)
    return listed


def _work_through(worker: Worker, found: Survey, concurrency: int | None) -> list[JobInfo]:
    """Run the jobs, along with any other workers of the queue, and also those that their results call for."""
    queue, names = worker.queue, worker.rules.by_name
    before = {job.task.id: job.finished for job in queue.jobs() if job.finished}
    found.queue_due_jobs(queue)
    if left := _unfinished(queue, names):
        with worker.running(concurrency, takes_events=False), track("Reconciling", len(left), "items") as advance:
            first = {job.task.id for job in left}
            while left:
                time.sleep(_POLL_SECONDS + len(left) / 250)  # listing a long queue is work, too
                left = _unfinished(queue, names)
                ended = first - {job.task.id for job in left}
                advance(len(ended))
                first -= ended
    ran = [job for job in queue.jobs() if job.task.rule in names and job.finished != before.get(job.task.id, 0)]
    return [JobInfo.of(job) for job in ran]


def _unfinished(queue: JobQueue, names: Collection[str]) -> list[QueuedJob]:
    return [job for job in queue.jobs(unfinished=True) if job.task.rule in names]
