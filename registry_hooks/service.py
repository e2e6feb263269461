"""`modelops hooks serve`: the receiver, a worker and the periodic sweep, in one process."""

import gc
import logging
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import uvicorn

from modelops.base.errors import ModelopsError, PermanentError
from modelops.base.text import counted
from registry_hooks.receiver import build_receiver
from registry_hooks.sweep import all_versions, survey
from registry_hooks.worker import Worker

_SECONDS_AFTER_A_FAILED_SWEEP = 10

log = logging.getLogger(__name__)


def receive(listener: socket.socket, worker: Worker, secrets: Sequence[str]) -> None:
    """Answer deliveries until a signal comes, which is then raised as KeyboardInterrupt."""
    # Answers must stay quick beside a busy job. An answer needs the interpreter's lock many times over, at the
    # usual 5 ms each, and a full collection would walk everything that MLflow has imported.
    sys.setswitchinterval(0.0005)
    gc.freeze()
    # asyncio does this only for sockets that it made. Without it, a kept-alive connection waits 40 ms for each answer.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    app = build_receiver(worker.queue, secrets)
    config = uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=5, ws="none")
    uvicorn.Server(config).run([listener])


@contextmanager
def sweeping(worker: Worker, seconds: float) -> Iterator[None]:
    """Sweep in the background: now, and then after every `seconds` unless that is 0."""
    stopping = threading.Event()

    def repeat() -> None:
        while True:
            pause = seconds or None
            if not _sweep(worker):
                pause = min(seconds or _SECONDS_AFTER_A_FAILED_SWEEP, _SECONDS_AFTER_A_FAILED_SWEEP)
            if stopping.wait(pause):
                return

    threading.Thread(target=repeat, daemon=True).start()
    try:
        yield
    finally:
        stopping.set()


def _sweep(worker: Worker) -> bool:
    """Run one sweep. Returns False if it failed in a way that makes it worth repeating soon."""
    try:
        versions = all_versions(worker.store) if worker.store.exists else []
        found = survey(worker.store, worker.queue, worker.rules.by_name.values(), versions, patient=True)
        found.queue_due_jobs(worker.queue)
        worker.queue.forget_old_events()
    except PermanentError as error:
        log.error("the sweep was refused: %s", " ".join(filter(None, [error.message, error.hint])))
        return True
    except ModelopsError as error:
        log.warning("the sweep failed, and will be repeated: %s", error.message)
        return False
    except Exception:  # sweeps are the safety net, so nothing may end them
        log.exception("the sweep met a bug")
        return False
    if found.due:
        log.info("the sweep of %s queued %s", counted(len(versions), "version"), counted(len(found.due), "job"))
    return True
