import shutil
import socket
from pathlib import Path

import pytest
import sqlalchemy as sa

from registry_hooks.database import DEFAULT_FILE, Database
from registry_hooks.queue import open_queue
from tests.registry_hooks.support import SECRET


@pytest.fixture(scope="session")
def empty_queue(tmp_path_factory):
    database = Database(sa.make_url(f"sqlite:///{tmp_path_factory.mktemp('queue') / DEFAULT_FILE}"))
    database.create()
    database.engine.dispose()
    return database.file


@pytest.fixture
def queue(empty_queue, own_folder):
    """The SQLite queue in the test's folder, with no worker."""
    shutil.copy(empty_queue, DEFAULT_FILE)
    Path(f"{DEFAULT_FILE}-locks").mkdir()
    with open_queue() as opened:
        yield opened


@pytest.fixture
def secret(monkeypatch):
    monkeypatch.setenv("MODELOPS_WEBHOOK_SECRET", SECRET)


@pytest.fixture
def closed_port():
    """A loopback port that this test holds, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]
