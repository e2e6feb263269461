import random

import pytest

from modelops.base.errors import StoreError
from modelops.base.limits import MIB
from modelops.storage.s3.client import s3_client
from modelops.storage.s3.location import S3Location
from modelops.tensors.streams import read_chunks

CONTENT = random.Random(0).randbytes(40 * MIB + 5)


def test_object_of_several_parts_reads_back_in_order_and_at_random(bucket):
    location = S3Location(f"s3://{bucket}/a b/c+d.pt")
    with location.create() as sink:
        for start in range(0, len(CONTENT), 3 * MIB):
            sink.write(CONTENT[start : start + 3 * MIB])
    file = location.open()
    assert b"".join(read_chunks(file)) == CONTENT
    for start in random.Random(1).sample(range(len(CONTENT) - 70_000), 20):
        assert file.read(start, 70_000) == CONTENT[start : start + 70_000]
    assert S3Location(f"s3://{bucket}/a b").files() == {"c+d.pt": len(CONTENT)}


def test_failed_write_leaves_no_object_and_no_upload(bucket):
    with pytest.raises(KeyboardInterrupt), S3Location(f"s3://{bucket}/a.pt").create() as sink:
        sink.write(CONTENT)
        raise KeyboardInterrupt
    assert "Contents" not in s3_client().list_objects_v2(Bucket=bucket)
    assert not s3_client().list_multipart_uploads(Bucket=bucket).get("Uploads")


def test_object_replaced_during_the_read_is_never_mixed_with_its_successor(bucket):
    location = S3Location(f"s3://{bucket}/a.pt")
    location.write_bytes(b"a" * MIB)
    file = location.open()
    assert file.read(0, 4) == b"aaaa"
    location.write_bytes(b"b" * MIB)
    with pytest.raises(StoreError, match="replaced while"):
        file.read(MIB - 4, 4)
