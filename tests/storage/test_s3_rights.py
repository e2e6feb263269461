"""A role that is limited to a prefix, on MinIO, which enforces the policy of a session."""

import json

import boto3
import pytest

from modelops.base.errors import MissingError, PermanentError
from modelops.base.limits import MIB
from modelops.storage.s3.client import s3_client
from modelops.storage.s3.location import S3Location, require_answer
from tests.support import servers
from tests.support.command_line import fails, ok

MLFLOWS = ("GetObject", "PutObject", "DeleteObject", "ListBucket")


@pytest.fixture
def limit_to(s3_endpoint, bucket, monkeypatch):
    """From the call on, this process has only those rights, and only below `artifacts/`."""
    servers.program("minio")
    sts = boto3.client("sts", endpoint_url=s3_endpoint)

    def limit(*rights):
        on_objects = [f"s3:{right}" for right in rights if right != "ListBucket"]
        statements = [{"Action": on_objects, "Resource": f"arn:aws:s3:::{bucket}/artifacts/*"}]
        if "ListBucket" in rights:
            below = {"StringLike": {"s3:prefix": "artifacts/*"}}
            statements.append({"Action": "s3:ListBucket", "Resource": f"arn:aws:s3:::{bucket}", "Condition": below})
        policy = {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", **item} for item in statements]}
        role = {"RoleArn": "arn:aws:iam::000000000000:role/test", "RoleSessionName": "test"}
        keys = sts.assume_role(Policy=json.dumps(policy), **role)["Credentials"]
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", keys["AccessKeyId"])
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", keys["SecretAccessKey"])
        monkeypatch.setenv("AWS_SESSION_TOKEN", keys["SessionToken"])

    return limit


def test_mlflows_four_rights_are_enough(s3_store, bucket, jasper_v1, limit_to):
    limit_to(*MLFLOWS)
    ok("import", jasper_v1, "--name", "jasper")
    assert ok("transform", "--model", "jasper@v1")["version"] == 2
    assert ok("doctor")["ok"]
    assert "does not exist" in fails(2, "inspect", f"s3://{bucket}/artifacts/absent.pt")
    folder = S3Location(f"s3://{bucket}/artifacts")
    folder.child("large").write_bytes(bytes(17 * MIB))
    assert folder.files()["large"] == 17 * MIB
    folder.remove()
    with pytest.raises(MissingError):
        folder.child("large").files()


def test_right_to_read_is_enough_for_an_object(bucket, jasper_v1, limit_to):
    s3_client().upload_file(jasper_v1, bucket, "artifacts/jasper.pt")
    limit_to("GetObject")
    assert ok("inspect", f"s3://{bucket}/artifacts/jasper.pt")["layout"] == "jasper:v1"


@pytest.mark.parametrize(
    ("right", "use"),
    [
        ("GetObject", lambda folder: folder.child("a").open()),
        ("PutObject", lambda folder: folder.child("b").write_bytes(b"b")),
        ("DeleteObject", lambda folder: folder.remove()),
        ("ListBucket", lambda folder: folder.files()),
    ],
)
def test_missing_right_is_named_and_is_permanent(bucket, limit_to, right, use):
    folder = S3Location(f"s3://{bucket}/artifacts/model")
    folder.child("a").write_bytes(b"a")
    limit_to(*(other for other in MLFLOWS if other != right))
    with pytest.raises(PermanentError, match=f"s3:{right}"):
        use(folder)


def test_wrong_key_is_not_taken_for_a_missing_right(bucket, limit_to, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    for use in (S3Location(f"s3://{bucket}/a.pt").open, lambda: require_answer(bucket)):
        with pytest.raises(PermanentError, match="SignatureDoesNotMatch"):
            use()
