"""`modelops ui`: run a local MLflow server for the current store, set up to send webhooks."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from modelops.base.errors import InputError, StoreError
from modelops.registry.artifacts.own_places import borrowed_location
from modelops.registry.client.local_server import answers, local_server
from modelops.registry.client.store import Store
from modelops.registry.publish.attempts import disown_runs

DEFAULT_PORT = 5000


@dataclass(frozen=True)
class Started:
    url: str
    tracking_uri: str
    """The tracking URI that clients should use while the server runs."""
    store: str
    warnings: Sequence[str]


def ui(on_ready: Callable[[Started], object], *, port: int | None = None, tracking_uri: str | None = None) -> None:
    """Run the server until it is interrupted."""
    store = Store.at(tracking_uri)
    if store.is_server:
        store, earlier_port = _behind(store)
        port = earlier_port if port is None else port
    borrowed = borrowed_location(store) if store.exists else None
    if borrowed:
        disown_runs(store)
    with local_server(store, DEFAULT_PORT if port is None else port) as (url, process):
        on_ready(Started(url, url, repr(store), [borrowed] if borrowed else []))
        if code := process.wait():
            raise StoreError(f"the MLflow server ended with status {code}.", "its own message is above.")


def _behind(server: Store) -> tuple[Store, int]:
    """Return the local database and the port of an earlier `modelops ui` that has stopped.

    The shell may still export the URI that it printed, which makes the store look like a server.
    """
    local = Store.at("sqlite:///mlflow.db")
    found = re.fullmatch(r"http://(?:127\.0\.0\.1|localhost):([0-9]{1,5})/?", server.registry_uri)
    if found is None or int(found[1]) > 65535 or not local.exists or answers(int(found[1])):
        raise InputError(
            f"the store, {server!r}, is a server already, and its UI is at that address.",
            "to serve a database instead, pass --tracking-uri sqlite:///mlflow.db.",
        )
    return local, int(found[1])
