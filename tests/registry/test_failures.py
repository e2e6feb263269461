"""Which of a server's answers are outages, and which servers cannot work. The servers here are small mocks."""

import datetime
import ipaddress
import json
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from modelops.registry.client.store import Store
from tests.support.command_line import cli, ok

HTML_404 = (404, "<!doctype html>\n<html lang=en>\n<title>404 Not Found</title>")


def mlflow_error(status, code, message="said the server"):
    return status, json.dumps({"error_code": code, "message": message})


ABSENT = mlflow_error(404, "RESOURCE_DOES_NOT_EXIST")


@pytest.fixture
def serving(monkeypatch):
    """Makes the store a server that gives the reply of the first key that is in a request's path, or else `{}`."""
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.delenv("MLFLOW_S3_ENDPOINT_URL")

    @contextmanager
    def serve(replies, tls=None):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.rfile.read(int(self.headers.get("Content-Length", 0)))
                paths.append(self.path)
                status, body = next((reply for part, reply in replies.items() if part in self.path), (200, "{}"))
                self.send_response(status)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body.encode())

            do_POST = do_DELETE = do_GET

            def log_message(self, *args):
                pass

        with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            paths = []
            if tls:
                server.socket = tls.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}")
            try:
                yield paths
            finally:
                server.shutdown()

    return serve


def failure(*args):
    ran = cli(*args, "--json")
    assert ran.code == 4, ran.stdout
    return ran.json["retryable"], f"{ran.json['error']} {ran.json['hint']}"


@pytest.mark.parametrize(
    ("reply", "retryable", "words"),
    [
        ((401, "Unauthorized"), False, "MLFLOW_TRACKING_TOKEN"),
        ((403, "<html>Forbidden</html>"), False, "permission was denied"),
        (HTML_404, False, "MLflow 3 server"),
        (mlflow_error(400, "INVALID_PARAMETER_VALUE"), False, "said the server"),
        (mlflow_error(400, "BAD_REQUEST", "value too long for type character varying(5000)"), False, "no room"),
        ((413, "<html>Too large</html>"), False, "413"),
        ((200, "<html>Sign in</html>"), False, "login page"),
        (mlflow_error(400, "BAD_REQUEST", "duplicate key value violates unique constraint"), True, "run it again"),
        (mlflow_error(500, "INTERNAL_ERROR"), True, "run it again"),
        ((429, "Slow down"), True, "run it again"),
        ((502, "<html>Bad gateway</html>"), True, "502"),
    ],
)
def test_only_what_can_pass_is_retryable(serving, reply, retryable, words):
    with serving({"/api/": reply}):
        found, text = failure("status")

    assert (found, words in text, "<html" in text) == (retryable, True, False), text
    assert ("run it again" in text) == retryable


def test_bad_input_is_not_retryable():
    assert cli("inspect", "absent.pt", "--json").json["retryable"] is False
    assert cli("inspect", "--no-such-flag", "--json").json["retryable"] is False


def test_a_server_without_logged_models_is_named_before_anything_is_written(serving, jasper_v1):
    with serving({"logged-models": HTML_404}) as paths:
        retryable, text = failure("import", jasper_v1, "--name", "jasper")
        [store, *_] = cli("doctor", "--json").json["checks"]

    assert not retryable and "upgrade the server to MLflow 3" in text
    assert store["outcome"] == "failed" and "no logged models" in store["detail"]
    assert not [path for path in paths if "create" in path]


def test_doctor_passes_on_a_server_without_webhooks(serving):
    with serving({"webhooks": HTML_404, "logged-models": ABSENT, "experiments/get": ABSENT}):
        checks = {check["name"]: check for check in ok("doctor")["checks"]}

    assert (checks["webhook"]["outcome"], checks["webhook"]["detail"]) == ("not run", "this server has no webhooks.")


@pytest.mark.parametrize(
    ("uri", "name"),
    [
        ("databricks-uc", "Unity Catalog"),
        ("uc:http://127.0.0.1:9", "Unity Catalog"),
        ("azureml://127.0.0.1:9/mlflow/v1.0", "Azure ML"),
        ("http://127.0.0.1:9/api/v4/projects/7/ml/mlflow", "GitLab"),
    ],
)
def test_a_registry_that_cannot_work_is_named_up_front(jasper_v1, monkeypatch, uri, name):
    monkeypatch.setattr("mlflow.MlflowClient", lambda *args: pytest.fail("it connected"))

    retryable, text = failure("import", jasper_v1, "--name", "jasper", "--tracking-uri", uri)

    assert not retryable and name in text


def test_sagemakers_uri_is_a_servers():
    assert Store.at("arn:aws:sagemaker:us-east-1:000000000000:mlflow-tracking-server/made-up").is_server


def self_signed(path):
    """One file with a key and its certificate, which serves as the server's, the client's and their authority's."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    hosts = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate, pem = builder.add_extension(hosts, False).sign(key, hashes.SHA256()), serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(secret + certificate.public_bytes(pem))
    return str(path.absolute())


def test_a_server_with_mutual_tls_is_reached_with_mlflows_settings(serving, monkeypatch):
    file = self_signed(Path("both.pem"))
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=file)
    tls.load_cert_chain(file)
    tls.verify_mode = ssl.CERT_REQUIRED

    with serving({}, tls) as paths:
        retryable, text = failure("status")
        assert not retryable and "MLFLOW_TRACKING_SERVER_CERT_PATH" in text
        monkeypatch.setenv("MLFLOW_TRACKING_SERVER_CERT_PATH", file)
        monkeypatch.setenv("MLFLOW_TRACKING_CLIENT_CERT_PATH", "absent.pem")
        retryable, text = failure("status")
        assert not retryable and "MLFLOW_TRACKING_CLIENT_CERT_PATH" in text
        monkeypatch.setenv("MLFLOW_TRACKING_CLIENT_CERT_PATH", file)

        assert ok("status")["versions"] == 0
        assert "/health" in paths
