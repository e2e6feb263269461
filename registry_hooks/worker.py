"""A worker: DBOS running this process's share of the events and jobs."""

import logging
import os
import socket
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from dbos import DBOS, DBOSConfig

from modelops.base.errors import StoreError
from modelops.base.text import without_credentials
from modelops.registry.client.hook_tags import HookOutcome
from modelops.registry.client.store import Store, import_mlflow
from modelops.registry.client.versions import find_version
from registry_hooks import jobs
from registry_hooks.events import Event
from registry_hooks.limits import DEFAULT_CONCURRENCY, PAUSES
from registry_hooks.notices import notify, warn_of_a_bad_url
from registry_hooks.presence import present
from registry_hooks.queue import (
    APPLICATION,
    EVENTS,
    FORMAT,
    JOBS,
    SERIALIZER,
    JobQueue,
    Task,
)
from registry_hooks.rules import Rules
from registry_hooks.sweep import survey

_EVENTS_AT_ONCE = 4
_POLL_SECONDS = 0.25
_GRACE_SECONDS = 10

log = logging.getLogger(__name__)


@dataclass
class Worker:
    store: Store
    queue: JobQueue
    rules: Rules
    id: str = field(default_factory=lambda: f"{socket.gethostname()}-{os.getpid()}-{uuid.uuid4().hex[:6]}")

    @contextmanager
    def running(self, concurrency: int | None = None, *, takes_events: bool = True) -> Iterator[None]:
        """Work in the background until the block ends. DBOS keeps `concurrency` for all workers of the queue."""
        import_mlflow()  # here, because threads that import it at the same time can see it half-made
        warn_of_a_bad_url()
        self.queue.database.create()
        config = DBOSConfig(
            name=APPLICATION,
            application_version=FORMAT,
            executor_id=self.id,
            system_database_url=self.queue.database.full_url,
            serializer=SERIALIZER,
            log_level="ERROR",
            enable_otlp=False,
            run_migrations=False,
        )
        with present(self.store, self.queue, self.id):
            try:
                with self.queue.database.errors("start a worker on"):
                    self._launch(config, concurrency, takes_events)
                yield
            finally:
                self._stop()

    def _launch(self, config: DBOSConfig, concurrency: int | None, takes_events: bool) -> None:
        DBOS(config=config)

        @DBOS.workflow(name=EVENTS)
        def handle_event(event: dict[str, Any]) -> dict[str, Any]:
            self.queue.await_lull()
            ending = _with_retries(lambda: self._dispatch(Event(**event)))
            _wake_soon(EVENTS)
            return ending

        @DBOS.workflow(name=JOBS)
        def handle_job(fields: dict[str, Any]) -> dict[str, Any]:
            task = Task(**fields)
            ending = _with_retries(lambda: self._attempt(task))
            outcome = HookOutcome.of(ending)
            if outcome.retryable:
                DBOS.run_step({"name": "give up"}, jobs.report_giving_up, self.store, task, outcome)
            DBOS.run_step({"name": "notify"}, notify, self.store, self.queue, task, outcome)
            _wake_soon(JOBS)
            return ending

        for name, limit in ((EVENTS, _EVENTS_AT_ONCE), (JOBS, concurrency)):
            self.queue.client.register_queue(
                name,
                worker_concurrency=limit or DEFAULT_CONCURRENCY,
                polling_interval_sec=_POLL_SECONDS,
                on_conflict="always_update" if limit else "never_update",
            )
        DBOS.listen_queues([EVENTS, JOBS] if takes_events else [JOBS])
        DBOS.launch()

    def _stop(self) -> None:
        """Give running jobs a moment to finish, and hand the rest back."""

        def own() -> list[str]:
            with suppress(StoreError), self.queue.database.errors("read"):
                found = self.queue.client.list_workflows(status="PENDING", executor_id=self.id, load_input=False)
                return [workflow.workflow_id for workflow in found]
            return []

        if is_busy := bool(own()):
            log.info("stopping; jobs that need more than %d s go back to the queue", _GRACE_SECONDS)
        DBOS.destroy(destroy_registry=True, workflow_completion_timeout_sec=_GRACE_SECONDS if is_busy else 0)
        if left := own():
            with suppress(StoreError), self.queue.database.errors("write to"):
                self.queue.client.resume_workflows(left)

    def _dispatch(self, event: Event, maker: str | None = None) -> HookOutcome:
        """Look up the event's version, and queue the jobs that are due for it. The rule that made it has none."""
        rules = [rule for rule in self.rules.by_name.values() if rule.is_woken_by(event) and rule.name != maker]
        try:
            if any(rule.is_for_model(event.name) for rule in rules):
                version = find_version(self.store, event.name, event.number)
                survey(self.store, self.queue, rules, [version] if version else []).queue_due_jobs(self.queue)
        except Exception as error:  # a job that leads here has its result already, and must not fail over this
            failed = jobs.failure(error)
            fate = "has to wait" if failed.retryable else "is left to the sweeps"
            log.warning("the event for %s@v%d %s: %s", event.name, event.number, fate, failed.reason)
            return failed
        return HookOutcome("unchanged")

    def _attempt(self, task: Task) -> HookOutcome:
        log.info("%s on %s: started", task.rule, task.source)
        outcome = jobs.attempt(self.store, self.rules, task)
        outcome = replace(outcome, warnings=tuple(map(without_credentials, outcome.warnings)))
        if outcome.permanent and outcome.rule_key is None and (rule := self.rules.by_name.get(task.rule)):
            outcome = replace(outcome, rule_key=rule.key)  # so that sweeps leave it until the rule is edited
        for text in outcome.warnings:
            log.warning("%s on %s: %s", task.rule, task.source, text)
        words = " ".join(filter(None, [outcome.status, outcome.result or outcome.run_id]))
        level = logging.WARNING if outcome.status == "failed" else logging.INFO
        log.log(level, "%s on %s: %s", task.rule, task.source, ": ".join(filter(None, [words, outcome.reason])))
        if outcome.result is not None:
            # A chain goes on without waiting for an event, which an embedded store would never send.
            name, _, number = outcome.result.rpartition("@v")
            maker = task.rule if outcome.status == "created" else None
            self._dispatch(Event("version", name, int(number)), maker)
            self._dispatch(Event("alias", name, int(number)), maker)
        return outcome


def _with_retries(attempt: Callable[[], HookOutcome]) -> dict[str, Any]:
    """The body of a workflow. Attempts and pauses are recorded, so a worker that takes over carries on from there."""
    for count, pause in enumerate((*PAUSES, None), 1):
        ending = {**DBOS.run_step({"name": "attempt"}, lambda: attempt().as_json()), "attempts": count}
        if pause is None or not HookOutcome.of(ending).retryable:
            break
        DBOS.sleep(pause)
    return ending


def _wake_soon(queue_name: str) -> None:
    # DBOS fills a free slot only at its next poll. By the time this timer fires, the workflow has freed its slot.
    threading.Timer(0.02, _wake, [queue_name]).start()


def _wake(queue_name: str) -> None:
    with suppress(Exception):  # the worker may have stopped meanwhile
        DBOS.wake_queue(queue_name)
