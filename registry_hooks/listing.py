"""`modelops hooks jobs` and `retry`: jobs as users see them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from modelops.base.errors import InputError
from modelops.registry.client.hook_tags import HookOutcome
from registry_hooks.queue import JobQueue, QueuedJob, Task


@dataclass(frozen=True, kw_only=True)
class JobInfo:
    id: str
    rule: str
    source: str
    state: str
    """`queued`, `running`, `done`, `skipped` or `failed`; in a dry run also `planned`."""
    status: str | None = None
    """Once done: `created`, `reused`, `unchanged` or `deleted`."""
    result: str | None = None
    run_id: str | None = None
    note: str | None = None
    error: str | None = None
    hint: str | None = None
    exit_code: int = 0
    """The exit code that `modelops transform` would have ended with."""
    retryable: bool = False
    """Whether the job's error is transient, in which case sweeps run it again."""
    warnings: Sequence[str] = ()
    attempts: int = 0
    worker: str | None = None
    created: str | None = None
    finished: str | None = None

    @classmethod
    def of(cls, job: QueuedJob) -> "JobInfo":
        return replace(
            cls.foreseen(job.task, job.outcome),
            state=job.state,
            status=job.outcome.status if job.outcome and job.state == "done" else None,
            attempts=job.attempts,
            worker=job.worker,
            created=_time_text(job.created),
            finished=None if job.finished is None else _time_text(job.finished),
        )

    @classmethod
    def foreseen(cls, task: Task, outcome: HookOutcome | None) -> "JobInfo":
        planned = cls(id=task.id, rule=task.rule, source=task.source, state="planned")
        if outcome is None:
            return planned
        ended = replace(planned, state=outcome.status, warnings=outcome.warnings, retryable=outcome.retryable)
        if outcome.status == "failed":
            return replace(ended, error=outcome.reason, hint=outcome.hint, exit_code=outcome.exit_code)
        return replace(ended, result=outcome.result, run_id=outcome.run_id, note=outcome.reason)


def list_jobs(queue: JobQueue) -> list[JobInfo]:
    """List the jobs, oldest first. A job that is waiting to try again shows its last error."""
    listed = []
    for job in queue.jobs() if queue.database.exists else []:
        if job.state == "running" and (attempts := queue.attempts_so_far(job)):
            job = replace(job, outcome=attempts[-1], attempts=len(attempts))
        listed.append(JobInfo.of(job))
    return listed


def retry_jobs(queue: JobQueue, wanted: Sequence[str]) -> list[JobInfo]:
    """Queue failed jobs again: those with one of the `wanted` ids, rules or sources, or else all."""
    failed = [job for job in queue.jobs() if job.state == "failed"] if queue.database.exists else []
    names = {job.task.id: {job.task.id, job.task.rule, job.task.source} for job in failed}
    for word in wanted:
        if not any(word in known for known in names.values()):
            raise InputError(f"no failed job has the id, rule or source '{word}'.", "see `modelops hooks jobs`.")
    chosen = [job for job in failed if not wanted or names[job.task.id].intersection(wanted)]
    queue.run_again(chosen, notify_again=True)
    return [JobInfo.of(job) for job in queue.jobs([job.task.id for job in chosen])]


def _time_text(milliseconds: int) -> str:
    return datetime.fromtimestamp(milliseconds / 1000, UTC).isoformat(timespec="seconds")
