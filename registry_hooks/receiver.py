"""The HTTP end: check a delivery, store its event, and only then answer."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect

from modelops.base.errors import InputError, StoreError
from registry_hooks.events import Event, parse_event
from registry_hooks.limits import MAX_BODY_BYTES
from registry_hooks.queue import JobQueue
from registry_hooks.signature import DELIVERY_ID, signature_problem

_BODY_SECONDS = 30

log = logging.getLogger(__name__)


def build_receiver(queue: JobQueue, secrets: Sequence[str], clock: Callable[[], float] = time.time) -> FastAPI:
    app = FastAPI(openapi_url=None)
    inbox = _Inbox(queue.add_events)

    @app.post("/webhook")
    async def webhook(request: Request) -> JSONResponse:
        try:
            body = await asyncio.wait_for(_read_body(request), _BODY_SECONDS)
        except (TimeoutError, ClientDisconnect):
            return _refusal(408, "the body did not arrive.")
        if body is None:
            return _refusal(413, "the body is over 1 MiB.")
        if problem := signature_problem(request.headers, body, secrets, clock()):
            return _refusal(401, problem)
        try:
            event = parse_event(body)
        except InputError as error:
            return _refusal(400, error.message)
        if event is None:
            return JSONResponse({"status": "ignored"})
        try:
            await inbox.store(request.headers[DELIVERY_ID], event)
        except StoreError as error:
            log.error(error.message)
            return _refusal(503, "the event could not be stored.")  # MLflow repeats a delivery after a 503
        return JSONResponse({"status": "stored"}, 202)

    @app.get("/healthz")
    def healthz() -> JSONResponse:
        try:
            queue.require_answer()
        except StoreError:
            return JSONResponse({"error": "the queue does not answer."}, 503)
        return JSONResponse({"status": "ok"})

    return app


class _Inbox:
    """Stores events in batches, so that a burst needs few writes.

    Those that arrive during one commit share the next.
    """

    def __init__(self, write: Callable[[Mapping[str, Event]], None]) -> None:
        self._write = write
        self._writer = ThreadPoolExecutor(1)
        self._turn = asyncio.Lock()
        self._batch: dict[str, Event] = {}
        self._commit: asyncio.Task[None] | None = None

    async def store(self, delivery_id: str, event: Event) -> None:
        self._batch[delivery_id] = event
        self._commit = self._commit or asyncio.create_task(self._commit_batch())
        await asyncio.shield(self._commit)

    async def _commit_batch(self) -> None:
        async with self._turn:
            batch, self._batch, self._commit = self._batch, {}, None
            await asyncio.wrap_future(self._writer.submit(self._write, batch))


async def _read_body(request: Request) -> bytes | None:
    """Read the request's body, or return None as soon as it is known to be too large."""
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        return None
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            return None
    return bytes(body)


def _refusal(status: int, reason: str) -> JSONResponse:
    log.warning("refused a delivery with %d: %s", status, reason)
    return JSONResponse({"error": reason}, status)
