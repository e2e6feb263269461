"""Taking over the jobs of dead workers, which DBOS leaves with them for good.

Each worker holds a lock of its own for as long as it lives. Unlike a heartbeat, that cannot be late on a busy machine.
"""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from dbos import WorkflowStatus

from modelops.base.errors import StoreError
from modelops.registry.client.store import Store
from registry_hooks.database import LockTakenError
from registry_hooks.jobs import report_giving_up
from registry_hooks.limits import MAX_DEATHS
from registry_hooks.notices import notify
from registry_hooks.queue import JOBS, JobQueue, Task, deaths, given_up

_WATCH_SECONDS = 1.0

log = logging.getLogger(__name__)


@contextmanager
def present(store: Store, queue: JobQueue, worker: str) -> Iterator[None]:
    """Mark this worker as alive, and take over dead workers' jobs, until the block ends."""
    holding, stopping = threading.Event(), threading.Event()

    def watch() -> None:
        while not stopping.is_set():
            with _logged(), queue.database.lock(f"worker {worker}") as require_held:
                holding.set()
                while not stopping.wait(_WATCH_SECONDS):
                    require_held()
                    with _logged():
                        _take_over(store, queue, worker)
            stopping.wait(_WATCH_SECONDS)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        holding.wait()
        yield
    finally:
        stopping.set()
        watcher.join(5 * _WATCH_SECONDS)


def _take_over(store: Store, queue: JobQueue, worker: str) -> None:
    with queue.database.errors("read"):
        running = queue.client.list_workflows(status="PENDING", load_input=False, load_output=False)
    for peer in {found.executor_id for found in running} - {worker}:
        with suppress(LockTakenError), queue.database.lock(f"worker {peer}", wait=False):
            # Listed again under the lock, because another worker may have just done all this.
            for found in queue.client.list_workflows(status="PENDING", executor_id=peer):
                queue.client.update_workflow_attributes(found.workflow_id, {"deaths": deaths(found) + 1}, merge=True)
                if deaths(found) + 1 < MAX_DEATHS:
                    log.warning("taking over %s from %s, which has died", found.workflow_id, peer)
                    queue.client.resume_workflow(found.workflow_id)
                else:
                    _give_up(store, queue, found)


def _give_up(store: Store, queue: JobQueue, found: WorkflowStatus) -> None:
    log.warning("giving up %s, which %d workers have died running", found.workflow_id, MAX_DEATHS)
    task = Task(**found.input["args"][0]) if found.name == JOBS and found.input is not None else None
    if task is not None:
        notify(store, queue, task, given_up(found))  # first, since `reconcile --wait` leaves once the job has ended
    queue.client.cancel_workflow(found.workflow_id)
    if task is not None:
        report_giving_up(store, task, given_up(found))


@contextmanager
def _logged() -> Iterator[None]:
    """Log and swallow any error. If the watcher thread ended, other workers would take this one for dead."""
    try:
        yield
    except StoreError as error:
        log.warning(error.message)
    except Exception:
        log.exception("the watch for dead workers met a bug")
