from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelops.base.errors import InputError
from modelops.base.refs import ArtifactRef, FileRef, VersionRef, parse_ref
from modelops.base.text import without_credentials
from modelops.storage.fence import NO_FENCE
from modelops.storage.locate import locate


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("jasper@v1", VersionRef("jasper", 1)),
        (" jasper@V12\n", VersionRef("jasper", 12)),
        ("jasper@2", VersionRef("jasper", "2")),
        ("jasper@Latest", VersionRef("jasper", "latest")),
        ("me@team@champion", VersionRef("me@team", "champion")),
        ("models:/jasper/3", VersionRef("jasper", 3)),
        ("models:/my%20model@champion", VersionRef("my model", "champion")),
        ("runs:/abc/ck/", ArtifactRef("runs:/abc/ck")),
        ("S3://bucket/Key@v1", FileRef("s3://bucket/Key@v1")),
        ("./jasper@v1", FileRef("./jasper@v1")),
        ("epoch@3.pt", FileRef("epoch@3.pt")),
    ],
)
def test_ref_means_what_the_manual_says(text, expected):
    assert parse_ref(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://me:p@ss@host/a.pt?X-Amz-Signature=1", "https://host/a.pt"),
        ("in postgresql+psycopg://me:pw@db/x?password=pw: down", "in postgresql+psycopg://db/x down"),
        ("jasper@v1 or s3://bucket/a?b", "jasper@v1 or s3://bucket/a?b"),
    ],
)
def test_credentials_are_removed_and_nothing_else(text, expected):
    assert without_credentials(text) == expected


PIECES = ["models:/", "runs:/", "s3://", "https://", "file://", "@", "v", "/", "[", ":", "%00", "9" * 5000, "..", "٣"]


@settings(derandomize=True, database=None, deadline=None, max_examples=500)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=6).map("".join))
def test_any_text_is_a_ref_or_one_of_our_errors(text):
    with suppress(InputError):
        ref = parse_ref(text)
        assert str(ref)
        if isinstance(ref, FileRef):
            assert locate(ref.uri, NO_FENCE).uri
