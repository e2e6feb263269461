"""The `modelops hooks` commands. `modelops --help` imports this module, so everything heavy is imported later."""

from __future__ import annotations

import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Annotated

import typer

from modelops.base.errors import CheckError, InputError
from modelops.cli.options import EPILOG, Command, TrackingUri, command_group
from modelops.cli.replies import Reply, announce, columns, logging_to_stderr
from registry_hooks.limits import DEFAULT_CONCURRENCY

if TYPE_CHECKING:
    from registry_hooks.listing import JobInfo
    from registry_hooks.worker import Worker

app = command_group("Transform new versions automatically, through registry webhooks.")

RulesFile = Annotated[str, typer.Option("--rules", metavar="FILE", help="The rules file.")]
Concurrency = Annotated[
    int, typer.Option("--concurrency", metavar="N", min=1, max=64, help="Jobs at once in each worker of the queue.")
]
_RULES = "rules.yaml"
_CACHE_NOTE = "MLflow caches its list of webhooks for up to 60 s; a sweep catches whatever is registered meanwhile."
_WORKER_NOTE = "`modelops hooks serve`, `worker` or `reconcile --wait` runs the queued jobs."


@app.command(cls=Command, epilog=EPILOG)
def install(
    url: Annotated[str, typer.Option("--url", metavar="URL", help="The receiver, as the MLflow server reaches it.")],
    name: Annotated[str, typer.Option("--name", metavar="NAME", help="The webhook's name in MLflow.")] = "modelops",
    tracking_uri: TrackingUri = None,
) -> Reply:
    """Create or update the webhook in MLflow, and test it."""
    from modelops.registry.client.store import Store
    from modelops.registry.client.webhooks import require_delivery, save_webhook
    from registry_hooks.signature import read_secrets

    if not (parts := re.fullmatch(r"(https?://[^/?#\s]+)(/[^?#\s]*)?(\?\S*)?", url.strip(), re.I)):
        raise InputError(f"'{url}' is not an http or https URL.", "write it like http://127.0.0.1:8000/webhook.")
    url = parts[1] + ((parts[2] or "").rstrip("/") or "/webhook") + (parts[3] or "")
    store = Store.at(tracking_uri)
    webhook, is_new = save_webhook(store, name, url, read_secrets()[0])
    require_delivery(store, webhook)
    status = "created" if is_new else "updated"
    data = {"status": status, "id": webhook.id, "name": name, "url": webhook.url, "events": webhook.events}
    return Reply(data, f"{status} the webhook '{name}', and {webhook.url} accepted its test event.\n{_CACHE_NOTE}")


@app.command(cls=Command, epilog=EPILOG)
def serve(
    rules: RulesFile = _RULES,
    host: Annotated[str, typer.Option("--host", metavar="HOST", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option("--port", metavar="N", min=0, max=65535, help="0 picks a free one.")] = 8000,
    reconcile_every: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, max=1e7, help="Between sweeps. 0 sweeps only at the start.")
    ] = 300,
    concurrency: Concurrency = DEFAULT_CONCURRENCY,
    tracking_uri: TrackingUri = None,
) -> None:
    """Run the receiver, with a worker and a periodic sweep.

    The secret is MODELOPS_WEBHOOK_SECRET; during a rotation, MODELOPS_WEBHOOK_SECRET_PREVIOUS is accepted too.
    Jobs that fail are posted to MODELOPS_NOTIFY_URL.
    """
    from modelops.registry.client.local_server import listen, url_of
    from modelops.registry.client.webhooks import NEEDS_SERVER
    from registry_hooks.signature import read_secrets

    secrets = read_secrets()
    with _service(rules, tracking_uri) as worker, listen(host, port) as listener, worker.running(concurrency):
        from registry_hooks.service import receive, sweeping

        url = f"{url_of(listener)}/webhook"
        silent = f"{worker.store!r} sends no webhooks, so only sweeps will find new versions. For a server, "
        warnings = [] if worker.store.is_server else [silent + NEEDS_SERVER]
        announce(_started(worker, f"listening on {url}", url=url, warnings=warnings))
        with sweeping(worker, reconcile_every):
            receive(listener, worker, secrets)


@app.command(cls=Command, epilog=EPILOG)
def worker(
    rules: RulesFile = _RULES, concurrency: Concurrency = DEFAULT_CONCURRENCY, tracking_uri: TrackingUri = None
) -> None:
    """Run one more worker on the queue.

    The queue is modelops-queue.db in this folder, or the PostgreSQL database at MODELOPS_QUEUE_URL.
    Jobs that fail are posted to MODELOPS_NOTIFY_URL.
    """
    with _service(rules, tracking_uri) as worker, worker.running(concurrency):
        announce(_started(worker, f"working as {worker.id}"))
        threading.Event().wait()


@app.command(cls=Command, epilog=EPILOG)
def reconcile(
    rules: RulesFile = _RULES,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the jobs that are due; write nothing.")] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Run the jobs here too, and wait until all have ended.")] = False,
    check: Annotated[bool, typer.Option("--check", help="With --dry-run: exit with 3 if a job is due.")] = False,
    concurrency: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=64, help="With --wait: jobs at once in each worker.")
    ] = None,
    tracking_uri: TrackingUri = None,
) -> Reply:
    """Apply the rules to the versions that already exist."""
    from modelops.base.text import counted
    from modelops.registry.client.store import Store
    from registry_hooks.queue import open_queue
    from registry_hooks.reconcile import reconcile
    from registry_hooks.rules_file import read_rules

    if check and not dry_run:
        raise InputError("--check is for a dry run.", "add --dry-run.")
    with logging_to_stderr("registry_hooks"), open_queue() as queue:
        store = Store.at(tracking_uri)
        summary = reconcile(store, queue, read_rules(rules), dry_run=dry_run, wait=wait, concurrency=concurrency)
    counts = [f"{count:,} {state}" for state, count in summary.counts.items()] or ["nothing to do"]
    lines = _job_lines([job for job in summary.jobs if job.state != "skipped"])
    lines.append(f"{counted(summary.versions, 'version')}: {', '.join(counts)}; {summary.settled:,} settled earlier.")
    if "queued" in summary.counts and not wait:
        lines.append(_WORKER_NOTE)
    codes = [job.exit_code for job in summary.jobs] if wait and not dry_run else []
    codes += [CheckError.exit_code for job in summary.jobs if check and job.state != "skipped"]
    return Reply(summary, "\n".join(lines), max(codes, default=0))


@app.command(cls=Command, epilog=EPILOG)
def jobs(
    failed: Annotated[bool, typer.Option("--failed", help="Only those that failed.")] = False,
    everything: Annotated[bool, typer.Option("--all", help="Also those whose rule turned out not to apply.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Exit with 3 if a job has failed.")] = False,
) -> Reply:
    """List the jobs, with their results, warnings or errors."""
    from registry_hooks.listing import list_jobs
    from registry_hooks.queue import open_queue

    with open_queue() as queue:
        if check and not queue.database.exists:
            hint = "run this in the workers' folder, or set MODELOPS_QUEUE_URL as it is set for them."
            raise InputError(f"there is no queue at {queue.database!r} to check.", hint)
        found = list_jobs(queue)
    shown = [job for job in found if (job.state == "failed" if failed else everything or job.state != "skipped")]
    code = CheckError.exit_code if check and any(job.state == "failed" for job in found) else 0
    return Reply({"jobs": shown}, "\n".join(_job_lines(shown)) or f"no such jobs in {queue.database!r}.", code)


@app.command(cls=Command, epilog=EPILOG)
def retry(
    wanted: Annotated[
        list[str] | None, typer.Argument(metavar="[JOB]...", help="A job's id, a rule or NAME@vN. Else all.")
    ] = None,
) -> Reply:
    """Queue failed jobs again. They run by the rules that the workers have now."""
    from registry_hooks.listing import retry_jobs
    from registry_hooks.queue import open_queue

    with open_queue() as queue:
        found = retry_jobs(queue, wanted or ())
    return Reply({"jobs": found}, "\n".join([*_job_lines(found), _WORKER_NOTE]) if found else "no job has failed.")


@contextmanager
def _service(rules_file: str, tracking_uri: str | None) -> Iterator[Worker]:
    """A worker for a command that runs until it is told to stop, which is then no error."""
    from modelops.registry.client.store import Store
    from registry_hooks.queue import open_queue
    from registry_hooks.rules_file import read_rules
    from registry_hooks.worker import Worker

    with suppress(KeyboardInterrupt), logging_to_stderr("registry_hooks"), open_queue() as queue:
        yield Worker(Store.at(tracking_uri), queue, read_rules(rules_file))


def _started(worker: Worker, text: str, **more: object) -> Reply:
    store, queue, rules = repr(worker.store), repr(worker.queue.database), list(worker.rules.by_name)
    lines = columns([("store", store), ("queue", queue), ("rules", ", ".join(rules))])
    return Reply(
        {**more, "worker": worker.id, "store": store, "queue": queue, "rules": rules}, "\n".join([text, *lines])
    )


def _job_lines(found: Sequence[JobInfo]) -> list[str]:
    def ending(job: JobInfo) -> str:
        words = [job.status, job.result or (job.run_id and f"run {job.run_id}"), job.note, job.error]
        return " ".join(filter(None, [*words, job.hint and f"Hint: {job.hint}"]))

    rows = []
    for job in found:
        rows.append((job.id, job.rule, job.source, job.state, ending(job)))
        rows += [("", "", "", "", f"Warning: {text}") for text in job.warnings]
    return columns([(*cells, " ".join(text.split())) for *cells, text in rows], indent="")
