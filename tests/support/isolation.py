"""The environment of every test and benchmark: nothing leaves loopback, and no real account can be reached."""

import os

SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "MLFLOW_S3_ENDPOINT_URL": "http://127.0.0.1:9",
    "MINIO_UPDATE": "off",
    "NO_PROXY": "127.0.0.1,localhost",
    "no_proxy": "127.0.0.1,localhost",
}


def isolate():
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "AWS_", "MODELOPS_"))]:
        del os.environ[name]
    os.environ.update(SETTINGS)
