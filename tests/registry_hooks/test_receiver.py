import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import requests
import uvicorn
from hypothesis import given, settings
from hypothesis import strategies as st

from modelops.base.errors import InputError
from registry_hooks.events import parse_event
from registry_hooks.limits import MAX_BODY_BYTES
from registry_hooks.receiver import build_receiver
from tests.registry_hooks.support import SECRET, event_body, signed
from tests.support.cases import DATA, case

pytestmark = pytest.mark.slow

NOW = 1_800_000_000
POINTERS = {
    "model_version.created": {"kind": "version", "name": "speech", "number": 4, "subject": None},
    "model_version.created.copied": {"kind": "version", "name": "speech-prod", "number": 2, "subject": None},
    "model_version.created.s3_source": {"kind": "version", "name": "speech", "number": 5, "subject": None},
    "model_version_alias.created": {"kind": "alias", "name": "speech", "number": 1, "subject": "candidate"},
    "model_version_tag.set": {"kind": "tag", "name": "speech", "number": 1, "subject": "reviewed"},
}


@contextmanager
def serving(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
def receiver(queue):
    state = SimpleNamespace(now=NOW)
    with serving(build_receiver(queue, [SECRET, "the previous one"], lambda: state.now)) as state.url:
        state.post = lambda body, headers: requests.post(f"{state.url}/webhook", body, headers=headers).status_code
        state.stored = lambda: [found.input["args"][0] for found in queue.client.list_workflows()]
        yield state


@pytest.mark.parametrize("name", sorted(path.stem for path in (DATA / "webhooks").glob("*.json")))
def test_a_captured_delivery_is_accepted_and_leaves_at_most_a_pointer(receiver, name):
    capture = json.loads(case("webhooks", f"{name}.json").read_text())
    for delivery in capture.get("attempts", [capture, capture]):
        receiver.now = int(delivery["headers"]["X-MLflow-Timestamp"]) + 97
        assert receiver.post(delivery["body"].encode(), delivery["headers"]) == (202 if name in POINTERS else 200)
    assert receiver.stored() == ([POINTERS[name]] if name in POINTERS else [])


def test_an_unsigned_wrong_or_stale_delivery_gets_401(receiver):
    body = event_body()
    good = signed(body, now=NOW)
    bad = [{key: value for key, value in good.items() if key != missing} for missing in good]
    bad += [{**good, key: value} for key in good for value in ("", "1800000001", "v1,\xe9", "9" * 5000)]
    bad += [{}, signed(body, "another", now=NOW), signed(body, "", now=NOW), signed(body + b" ", now=NOW)]
    bad += [signed(body, now=NOW - 301), signed(body, now=NOW + 301)]

    assert {receiver.post(body, headers) for headers in bad} == {401}
    assert receiver.post(b"not JSON, but nobody looks", {}) == 401
    assert receiver.stored() == []


def test_both_secrets_are_accepted_during_a_rotation(receiver):
    for secret in (SECRET, "the previous one"):
        assert receiver.post(event_body(), signed(event_body(), secret, now=NOW - 300)) == 202


def test_a_body_over_1_mib_gets_413_with_or_without_a_length(receiver):
    largest = event_body().ljust(MAX_BODY_BYTES)
    too_large = largest + b" "

    assert receiver.post(too_large, signed(too_large, now=NOW)) == 413
    assert receiver.post(iter([largest, b" "]), signed(too_large, now=NOW)) == 413
    assert receiver.stored() == []
    assert receiver.post(largest, signed(largest, now=NOW)) == 202


def test_a_malformed_body_gets_400(receiver):
    bodies = [b"", b"{", b"[]", b"{}", b"\xff\xfe\xfd", b"[" * 100_000, b'{"entity": 1, "action": "set", "data": {}}']
    bodies += [event_body(version=version) for version in (None, "one", "-1", 1.5, True, "9" * 5000)]
    bodies += [event_body(name=name) for name in (None, "", ["jasper"], "a\0b", "\ud800")]
    bodies += [event_body("model_version_tag.set"), event_body("model_version_alias.created", alias=7)]

    assert {receiver.post(body, signed(body, now=NOW)) for body in bodies} == {400}
    assert receiver.stored() == []


def test_events_for_our_own_tags_are_ignored(receiver):
    body = event_body("model_version_tag.set", key="modelops.hook.migrate", value="{}")

    assert (receiver.post(body, signed(body, now=NOW)), receiver.stored()) == (200, [])


def test_every_delivery_of_a_burst_is_stored_once_by_the_time_of_its_answer(receiver):
    def deliver(number):
        body = event_body(version=str(number))
        assert receiver.post(body, signed(body, delivery=f"delivery-{number}", now=NOW)) == 202
        assert number in [event["number"] for event in receiver.stored()]

    with ThreadPoolExecutor(10) as senders:
        list(senders.map(deliver, sorted([*range(1, 21)] * 2)))

    assert sorted(event["number"] for event in receiver.stored()) == [*range(1, 21)]


def test_an_event_that_cannot_be_stored_gets_a_status_that_mlflow_retries(receiver, queue):
    assert requests.get(f"{receiver.url}/healthz").json() == {"status": "ok"}
    with queue.database.engine.begin() as connection:
        connection.exec_driver_sql("ALTER TABLE workflow_status RENAME TO away")

    assert receiver.post(event_body(), signed(event_body(), now=NOW)) == 503
    assert requests.get(f"{receiver.url}/healthz").status_code == 503

    with queue.database.engine.begin() as connection:
        connection.exec_driver_sql("ALTER TABLE away RENAME TO workflow_status")
    assert receiver.post(event_body(), signed(event_body(), now=NOW)) == 202


_VALUES = st.recursive(st.none() | st.integers() | st.floats() | st.text(), st.lists, max_leaves=3)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.dictionaries(st.sampled_from(["name", "version", "key", "source"]), _VALUES), st.integers(0, 400))
def test_a_damaged_body_is_an_event_or_our_error(data, length):
    try:
        event = parse_event(event_body("model_version_tag.set", **{"key": "k", **data})[:length])
    except InputError:
        return
    assert isinstance(event.name, str)
    assert event.number >= 0
