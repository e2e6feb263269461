import shutil
import socket
import sqlite3
import stat
from pathlib import Path

import pytest
from cryptography.fernet import Fernet

from modelops.base.errors import InputError
from modelops.registry.client.local_server import KEY_FILE, kept_key
from tests.conftest import Registry
from tests.support.command_line import COMMAND, fails, ok
from tests.support.servers import answers, free_port, running, wait_for


@pytest.mark.server
def test_ui_serves_the_store_ready_for_webhooks_and_stops_with_its_server(empty_database, jasper_v1, tmp_path):
    shutil.copy(empty_database, tmp_path)
    ok("import", jasper_v1, "--name", "jasper")
    url, log = f"http://127.0.0.1:{free_port()}", Path("ui.log")

    # As in a shell that still has the export from last time.
    with running([*COMMAND, "ui"], log, f"{url}/health", {"MLFLOW_TRACKING_URI": url}) as process:
        wait_for(lambda: f"export MLFLOW_TRACKING_URI={url}\n" in log.read_text(), "the line to export")
        assert ok("transform", "--model", "jasper@v1", "--tracking-uri", url)["version"] == 2
        Registry(url, "jasper").client.create_webhook(
            "local", f"{url}/hook", ["model_version.created"], secret="s3cret"
        )
        assert "is a server already" in fails(2, "ui", "--tracking-uri", url)
        process.terminate()
        assert process.wait(60) == 0
        assert not answers(f"{url}/health")

    assert ok("verify", "jasper@v2")["ok"]
    [(stored,)] = sqlite3.connect("mlflow.db").execute("SELECT secret FROM webhooks")
    assert Fernet(kept_key(tmp_path)).decrypt(stored) == b"s3cret"


def test_the_key_is_private_and_a_damaged_one_is_never_replaced(tmp_path):
    assert kept_key(tmp_path) == kept_key(tmp_path)
    assert stat.S_IMODE(Path(KEY_FILE).stat().st_mode) == 0o600

    Path(KEY_FILE).write_text("short")
    with pytest.raises(InputError, match="does not hold a Fernet key"):
        kept_key(tmp_path)
    assert Path(KEY_FILE).read_text() == "short"


def test_a_port_in_use_is_refused_before_anything_is_created():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "address already in use" in fails(2, "ui", "--port", taken.getsockname()[1])
    assert not list(Path().iterdir())
