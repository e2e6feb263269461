"""MLflow's own server on loopback, with the settings that local webhooks need."""

import base64
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from modelops.base.errors import InputError, StoreError
from modelops.registry.client.store import Store
from modelops.registry.client.webhooks import KEY_SETTING, LOCAL_SETTINGS
from modelops.storage.atomic import move_into_place
from modelops.storage.local import os_errors
from modelops.storage.scratch import locked, scratch_folder

HOST = "127.0.0.1"
KEY_FILE = "modelops-webhook.key"
_DEFAULT_SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # By default a new webhook misses events for a minute.
    "MLFLOW_WEBHOOK_CACHE_TTL": "1",
    # Its job runner is several more processes, for features that have nothing to do with a registry.
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
}
_STOP_SECONDS = 20


@contextmanager
def local_server(store: Store, port: int) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    """Start the server, yield its URL and process once it answers, and stop it when the block ends."""
    with listen(HOST, port) as probe:
        url, port = url_of(probe), probe.getsockname()[1]
    store.create()
    database = store.database
    folder = Path.cwd() if database is None else database.parent
    inherited = {
        name: value for name, value in os.environ.items() if not name.endswith(("TRACKING_URI", "REGISTRY_URI"))
    }
    settings = _DEFAULT_SETTINGS | LOCAL_SETTINGS | inherited
    settings[KEY_SETTING] = os.environ.get(KEY_SETTING) or kept_key(folder)
    # Through the environment, because any user of the machine can read a command line, passwords included.
    settings |= {"MLFLOW_BACKEND_STORE_URI": store.tracking_uri, "MLFLOW_REGISTRY_STORE_URI": store.registry_uri}
    command = [sys.executable, "-m", "mlflow", "server", "--host", HOST, "--port", str(port), "--workers", "1"]
    # Plain paths rather than the server's proxy, so that the files can still be read once it has stopped.
    command += ["--default-artifact-root", (folder / "mlruns").as_uri()]
    command += ["--artifacts-destination", (folder / "mlartifacts").as_uri(), "--uvicorn-opts", "--log-level warning"]
    process = subprocess.Popen(command, env=settings, cwd=folder, stdin=subprocess.DEVNULL, stdout=sys.__stderr__)
    try:
        while not answers(port):
            if process.poll() is not None:
                raise StoreError(f"the MLflow server for {store!r} ended as it started.", "its own message is above.")
            time.sleep(0.2)
        yield url, process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
        process.kill()


def kept_key(folder: Path) -> str:
    """Read or create the key that encrypts webhook secrets.

    With any other key, a server cannot even list its webhooks.
    """
    path = folder / KEY_FILE
    with os_errors("keep a key in", path):
        with locked(folder):
            if not path.exists():
                with scratch_folder(folder) as scratch:
                    (scratch / KEY_FILE).touch(0o600)
                    (scratch / KEY_FILE).write_bytes(base64.urlsafe_b64encode(os.urandom(32)) + b"\n")
                    move_into_place(scratch / KEY_FILE, path, overwrite=False)
        key = path.read_bytes().strip()
    with suppress(ValueError):
        if len(base64.urlsafe_b64decode(key)) == 32:
            return key.decode("ascii")
    raise InputError(f"{path} does not hold a Fernet key.", "restore it; the store's webhooks are encrypted with it.")


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0].lower()
        raise InputError(f"cannot listen on {host}:{port}: {reason}.", "choose another address or --port.") from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def answers(port: int) -> bool:
    with suppress(OSError, HTTPException), closing(HTTPConnection(HOST, port, timeout=5)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False
