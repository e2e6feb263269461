"""The environment of every test and benchmark: nothing leaves loopback, and no real account can be reached."""

import os

SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # As the command line sets them, so that a test of the Python API does not depend on which test came before it.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "MLFLOW_S3_ENDPOINT_URL": "http://127.0.0.1:9",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MINIO_UPDATE": "off",
    "NO_PROXY": "127.0.0.1,localhost",
    "no_proxy": "127.0.0.1,localhost",
}


def isolate():
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "AWS_", "MODELOPS_"))]:
        del os.environ[name]
    os.environ.update(SETTINGS)
