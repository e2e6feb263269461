"""The DBOS queue as its clients see it: events and jobs go in, and jobs can be listed and run again.

A job is one rule on one version. Its workflow id is made from the two, which is what makes a repeat harmless.
"""

import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any, Literal, TypeAlias

from dbos import DBOSClient, DBOSPortableJSONSerializer, EnqueueOptions, WorkflowStatus
from dbos import error as dbos_errors

from modelops.records.job_key import job_key
from modelops.registry.client.hook_tags import HookOutcome
from modelops.registry.client.versions import Version
from registry_hooks.database import Database
from registry_hooks.events import Event
from registry_hooks.limits import MAX_DEATHS

APPLICATION = "modelops-hooks"
# DBOS gives work only to workers of the same application version, so this is the format of the stored arguments.
FORMAT = "1"
EVENTS, JOBS = "events", "jobs"
"""The names of the two queues. Each is also the name of the workflow that runs on that queue."""
# DBOS's default is pickle, which would let whoever can write to the database run code in every worker.
SERIALIZER = DBOSPortableJSONSerializer()

_UNFINISHED = ["ENQUEUED", "DELAYED", "PENDING"]
_IDS_PER_QUERY = 500
_LULL_SECONDS, _MOST_SECONDS_FOR_A_LULL = 0.2, 1.0
_EVENTS_KEPT = timedelta(days=1)

State: TypeAlias = Literal["queued", "running", "done", "skipped", "failed"]


@dataclass(frozen=True)
class Task:
    """What a job is to do."""

    rule: str
    name: str
    number: int
    version_id: str

    @classmethod
    def of(cls, rule: str, version: Version) -> "Task":
        return cls(rule, version.name, version.number, version.id)

    @property
    def id(self) -> str:
        return job_key(self.rule, self.name, self.version_id)[:16]

    @property
    def source(self) -> str:
        return f"{self.name}@v{self.number}"


@dataclass(frozen=True)
class QueuedJob:
    task: Task
    state: State
    outcome: HookOutcome | None
    attempts: int
    worker: str | None
    created: int
    finished: int | None
    """When the job ended, or None. Like `created`, it is in milliseconds since 1970."""

    @classmethod
    def of(cls, found: WorkflowStatus) -> "QueuedJob":
        assert found.input is not None
        task, worker, created = Task(**found.input["args"][0]), found.executor_id, found.created_at or 0
        if found.status in _UNFINISHED:
            if found.status == "PENDING":
                return cls(task, "running", None, 0, worker, created, None)
            return cls(task, "queued", None, 0, None, created, None)
        if found.status == "SUCCESS" and found.output:
            outcome, attempts = HookOutcome.of(found.output), found.output["attempts"]
        else:
            outcome, attempts = given_up(found), deaths(found)
        state: State = outcome.status if outcome.status in ("skipped", "failed") else "done"
        return cls(task, state, outcome, attempts, worker, created, found.completed_at or found.updated_at)


def deaths(found: WorkflowStatus) -> int:
    """How many workers have died while running this workflow."""
    return int((found.attributes or {}).get("deaths", 0))


def given_up(found: WorkflowStatus) -> HookOutcome:
    reason = str(found.error or f"its worker died {MAX_DEATHS} times while running it.")
    return HookOutcome("failed", reason=reason, hint="see the workers' logs and memory limits.", exit_code=1)


class JobQueue:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._last_delivery = -math.inf

    @cached_property
    def client(self) -> DBOSClient:
        return DBOSClient(
            system_database_engine=self.database.engine,
            application_name=APPLICATION,
            serializer=SERIALIZER,
            retry_connection_errors=False,
            lazy=True,
        )

    def require_answer(self) -> None:
        with self.database.errors("read"):
            self.client.list_workflows(workflow_ids=[""], load_input=False, load_output=False)

    def add_events(self, events: Mapping[str, Event]) -> None:
        """Store events, keyed by delivery id. They are durable when this returns."""
        self._last_delivery = time.monotonic()
        self._add(EVENTS, {f"event-{job_key(delivery)[:32]}": asdict(event) for delivery, event in events.items()})

    def await_lull(self) -> None:
        """Wait briefly for a burst of deliveries to this process to end, since SQLite takes one writer at a time."""
        deadline = time.monotonic() + _MOST_SECONDS_FOR_A_LULL
        while time.monotonic() < min(self._last_delivery + _LULL_SECONDS, deadline):
            time.sleep(_LULL_SECONDS)

    def add_jobs(self, tasks: Sequence[Task]) -> None:
        for task in tasks:  # one by one, so that a long sweep never locks the receiver out
            self._add(JOBS, {task.id: asdict(task)})

    def jobs(self, ids: Sequence[str] | None = None, *, unfinished: bool = False) -> list[QueuedJob]:
        """The jobs with these ids, or else all jobs, oldest first."""
        groups = (
            [None] if ids is None else [list(ids[n : n + _IDS_PER_QUERY]) for n in range(0, len(ids), _IDS_PER_QUERY)]
        )
        status = _UNFINISHED if unfinished else None
        with self.database.errors("read"):
            pages = [self.client.list_workflows(workflow_ids=group, name=JOBS, status=status) for group in groups]
        return [QueuedJob.of(found) for page in pages for found in page]

    def attempts_so_far(self, job: QueuedJob) -> list[HookOutcome]:
        with self.database.errors("read"):
            steps = self.client.list_workflow_steps(job.task.id)
        return [
            HookOutcome.of(step["output"]) for step in steps if step["function_name"] == "attempt" and step["output"]
        ]

    def run_again(self, jobs: Iterable[QueuedJob], *, notify_again: bool = False) -> None:
        """Queue jobs again. Unless `notify_again` is set, a job that fails as it did before sends no second notice."""
        reset = {"deaths": 0, "notice": ""} if notify_again else {"deaths": 0}
        for job in jobs:
            # DBOS refuses if somebody else has just queued it again, and that serves as well.
            with self.database.errors("write to"), suppress(dbos_errors.DBOSException):
                self.client.update_workflow_attributes(job.task.id, reset, merge=True)
                self.client.rewind_workflow(job.task.id)

    def last_notice(self, task: Task) -> str | None:
        """What `record_notice` was last given for this job."""
        with self.database.errors("read"):
            found = self.client.list_workflows(workflow_ids=[task.id], load_input=False, load_output=False)
        attributes = found[0].attributes if found else None
        return (attributes or {}).get("notice") or None

    def record_notice(self, task: Task, failure: str | None) -> None:
        with self.database.errors("write to"):
            self.client.update_workflow_attributes(task.id, {"notice": failure or ""}, merge=True)

    def forget_jobs(self, jobs: Sequence[QueuedJob]) -> int:
        """Delete finished jobs, except those that have been queued again since they were listed. Returns how many."""
        count = 0
        for start in range(0, len(jobs), _IDS_PER_QUERY):
            listed = {job.task.id: job for job in jobs[start : start + _IDS_PER_QUERY]}
            unchanged = [job.task.id for job in self.jobs(list(listed)) if job == listed[job.task.id]]
            with self.database.errors("tidy"):
                self.client.delete_workflows(unchanged)
            count += len(unchanged)
        return count

    def forget_old_events(self) -> None:
        """Delete events that were handled over a day ago. A repeated delivery is refused as stale long before that."""
        before = (datetime.now(UTC) - _EVENTS_KEPT).isoformat()
        with self.database.errors("tidy"):
            while old := self.client.list_workflows(
                name=EVENTS, completed_before=before, limit=_IDS_PER_QUERY, load_input=False, load_output=False
            ):
                self.client.delete_workflows([found.workflow_id for found in old])

    def _add(self, kind: str, arguments: Mapping[str, Mapping[str, Any]]) -> None:
        with self.database.errors("write to"), self.database.engine.begin() as connection:
            # In order, so that two receivers with the same deliveries cannot deadlock.
            for workflow_id, argument in sorted(arguments.items()):
                options = EnqueueOptions(
                    workflow_name=kind, queue_name=kind, workflow_id=workflow_id, app_version=FORMAT
                )
                self.client.enqueue_in_transaction(connection, options, argument)


@contextmanager
def open_queue() -> Iterator[JobQueue]:
    """The queue that the environment names. Nothing is created until `database.create()`."""
    queue = JobQueue(Database.from_environment())
    try:
        yield queue
    finally:
        queue.database.engine.dispose()
