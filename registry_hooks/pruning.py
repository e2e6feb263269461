"""The hooks' part of `modelops gc`."""

from collections.abc import Sequence

from modelops.registry.client.census import every_version
from modelops.registry.client.hook_tags import outcomes
from modelops.registry.client.store import Store
from modelops.registry.client.versions import Version
from modelops.registry.runs import Run
from registry_hooks.queue import QueuedJob, open_queue


def prune(store: Store, before: int, delete: bool) -> tuple[dict[str, int], list[str]]:
    """Count, or delete, the finished jobs and unheld lock files from `before` (milliseconds since 1970) or earlier."""
    with open_queue() as queue:
        if not queue.database.exists:
            return {}, []
        finished = [job for job in queue.jobs() if job.finished is not None]
        versions = {version.id: version for version in every_version(store)} if finished else {}
        old = [job for job in finished if (job.finished or 0) <= before]
        warnings = []
        if old and not _is_for(store, finished, versions):
            old = []
            warnings.append(f"No job in {queue.database!r} is known to be for this store, so none is pruned.")
        spent = [job for job in old if not _is_needed(job, versions.get(job.task.version_id))]
        jobs = queue.forget_jobs(spent) if delete else len(spent)
        return {"hook job": jobs, "lock file": queue.database.prune_locks(before, delete=delete)}, warnings


def _is_for(store: Store, jobs: Sequence[QueuedJob], versions: dict[str, Version]) -> bool:
    """Whether the queue's jobs belong to this store.

    A queue does not name its store, and in any other store each job's source would seem to have been deleted.
    """
    runs = [job.outcome.run_id for job in jobs if job.outcome and job.outcome.run_id]
    return any(job.task.version_id in versions for job in jobs) or any(Run.find(store, run) for run in runs[-10:])


def _is_needed(job: QueuedJob, source: Version | None) -> bool:
    """Whether `hooks retry` needs the job, or a sweep would run it again if it were forgotten."""
    if source is None or job.outcome is None:
        return False
    if job.state == "failed":
        return True
    tagged = outcomes(source).get(job.task.rule)
    # An outcome without a rule key would not stop a sweep from running the job again anyway.
    return job.outcome.rule_key not in (None, tagged and tagged.rule_key)
