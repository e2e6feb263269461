"""Telling people, through a chat tool's incoming webhook, that a job has failed."""

import logging
import os
import re
import shlex
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import requests

from modelops.base.errors import StoreError
from modelops.registry.client.hook_tags import HookOutcome
from modelops.registry.client.store import Store
from modelops.registry.pages.markdown import version_address
from registry_hooks.limits import NOTICE_SECONDS
from registry_hooks.queue import JobQueue, Task

URL_SETTING = "MODELOPS_NOTIFY_URL"
_MAX_QUOTED = 500
# Slack reads `<!channel>` and `<URL|label>` even in a code span, and a backtick would end the span.
_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "`": "'"})
_GROUP_MENTION = re.compile(r"@(?=(?:all|channel|everyone|here)\b)", re.I)

log = logging.getLogger(__name__)


def notify(store: Store, queue: JobQueue, task: Task, outcome: HookOutcome) -> None:
    """Post a job's failure, unless that was done when a sweep last ran the job. Whatever goes wrong is only logged."""
    if not (url := _url()):
        return
    # The reason is left out of this key, because its wording can differ from one attempt to the next.
    failure = f"{outcome.rule_key} {outcome.exit_code} {outcome.retryable}" if outcome.status == "failed" else None
    try:
        if failure == queue.last_notice(task):
            return
        if failure is not None and (problem := _post(url, notice(store, task, outcome))):
            log.warning("%s on %s: the notice was not sent: %s.", task.rule, task.source, problem)
        else:
            queue.record_notice(task, failure)
    except StoreError as error:
        log.warning("%s on %s: cannot keep track of its notices: %s", task.rule, task.source, error.message)


def warn_of_a_bad_url() -> None:
    """Warn of an invalid notice URL when a worker starts, since the first failed job may be months away."""
    if (url := _url()) and not _host(url):
        log.warning("%s is not an http or https URL, so no notice of a failed job will be sent.", URL_SETTING)


def notice(store: Store, task: Task, outcome: HookOutcome) -> dict[str, Any]:
    """The JSON body. `text` is for people, and the other fields hold the same facts unescaped."""
    link = version_address(store, task.name, task.number)
    lines = [
        f"modelops: the rule {_quoted(task.rule)} failed on {_quoted(task.source)}.",
        _quoted(outcome.reason or "no reason was recorded."),
        outcome.hint and f"Hint: {_quoted(outcome.hint)}",
        "Sweeps will try it again, with no further notice of this."
        if outcome.retryable
        else f"Once the cause is mended, run `modelops hooks retry {shlex.quote(task.id)}`.",
        link and link.translate(_ESCAPES),
    ]
    return {
        "text": "\n".join(filter(None, lines)),
        "rule": task.rule,
        "source": task.source,
        "reason": outcome.reason,
        "hint": outcome.hint,
        "link": link,
        "job": task.id,
        "retryable": outcome.retryable,
    }


def _quoted(text: str) -> str:
    """A one-line code span, in which a chat tool makes no link, mention or formatting of what a user wrote."""
    line = "".join(char for char in " ".join(text.split()) if char.isprintable())
    line = line if len(line) <= _MAX_QUOTED else f"{line[:_MAX_QUOTED]}..."
    return "`" + _GROUP_MENTION.sub("@\N{ZERO WIDTH SPACE}", line.translate(_ESCAPES)) + "`"


def _post(url: str, body: dict[str, Any]) -> str | None:
    """Post a notice, and return what went wrong or None.

    Only the host is named, since the rest of the URL is secret.
    """
    if not (host := _host(url)):
        return f"{URL_SETTING} is not an http or https URL"
    try:
        # After a redirect, requests would send a GET without the body, and its 200 would pass for a delivery.
        with requests.post(url, json=body, timeout=NOTICE_SECONDS, allow_redirects=False, stream=True) as reply:
            return None if 200 <= reply.status_code < 300 else f"{host} answered {reply.status_code}"
    except requests.Timeout:
        return f"{host} did not answer within {NOTICE_SECONDS:g} s"
    except (OSError, ValueError) as error:
        return f"the request to {host} failed ({type(error).__name__})"


def _url() -> str:
    return os.environ.get(URL_SETTING, "").strip()


def _host(url: str) -> str | None:
    with suppress(ValueError):
        parts = urlsplit(url)
        return parts.hostname if parts.scheme in ("http", "https") else None
    return None
