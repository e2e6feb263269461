import gzip
import itertools
import logging
import random
from contextlib import closing

import pytest
import torch

from modelops.base.errors import MissingError, PermanentError, StoreError
from modelops.base.limits import MIB
from modelops.storage.fence import NO_FENCE
from modelops.storage.locate import locate
from tests.support.command_line import ok
from tests.support.web import web_server

CONTENT = random.Random(0).randbytes(MIB)
OFFSETS = range(900_000, -1, -100_000)
EXPECTED = [CONTENT[offset : offset + 50_000] for offset in OFFSETS]


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    monkeypatch.setattr("time.sleep", (asked := []).append)
    return asked


def read(url):
    """Backwards, so that each read is a request."""
    with closing(locate(url, NO_FENCE).open()) as file:
        return [bytes(file.read(offset, 50_000)) for offset in OFFSETS]


def identity(url):
    with closing(locate(url, NO_FENCE).open()) as file:
        return file.identity


def test_ranges_of_several_files_share_one_connection():
    with web_server(lambda request: request.send_file(CONTENT)) as web:
        assert read(f"{web.url}/a.pt") == read(f"{web.url}/b.pt") == EXPECTED
    assert all("Range" in headers for _, _, headers, _ in web.log)
    assert len({client for *_, client in web.log}) == 1


def test_redirect_is_followed_once_and_again_when_its_target_expires():
    uses = []

    def storage(request):
        uses.append(request.path)
        request.send_file(CONTENT) if uses.count(request.path) <= 6 else request.reply(403)

    with (
        web_server(storage) as cdn,
        web_server(lambda request: request.reply(302, headers={"Location": f"{cdn.url}/f?t={len(uses)}"})) as hub,
    ):
        assert read(hub.url.replace("//", "//me:secret@") + "/a.pt") == EXPECTED
    assert ["Authorization" in headers for _, _, headers, _ in hub.log] == [True, True]
    assert not any("Authorization" in headers for _, _, headers, _ in cdn.log)


@pytest.mark.parametrize("number", [0, 3])
@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("fault", ["429", "503", "hang up", "break off"])
def test_one_fault_does_not_end_the_read_or_log_the_signature(fault, ranges, number, pauses, caplog):
    counter, number = itertools.count(), number if ranges else 0

    def answer(request):
        if next(counter) != number:
            request.send_file(CONTENT, ranges=ranges)
        elif fault.isdigit():
            request.reply(int(fault), headers={"Retry-After": "7200"})
        else:
            request.hang_up() if fault == "hang up" else request.send_file(CONTENT, ranges=ranges, breaks_off=True)

    with web_server(answer) as web, caplog.at_level(logging.INFO):
        assert read(f"{web.url}/a.pt?sig=secret") == EXPECTED
    assert "secret" not in caplog.text
    assert (60 in pauses) == fault.isdigit()


@pytest.mark.parametrize(
    ("status", "kind"), [(401, PermanentError), (403, PermanentError), (404, MissingError), (503, StoreError)]
)
def test_only_a_refusal_that_may_pass_is_retried(status, kind):
    with web_server(lambda request: request.reply(status)) as web, pytest.raises(kind, match=str(status)) as raised:
        read(f"{web.url}/a.pt?sig=secret")
    assert raised.value.retryable == (len(web.log) > 1) == (status == 503)
    assert "secret" not in raised.value.message


def _ranges_only_at_first(request, number):
    request.send_file(CONTENT, ranges=number < 3)


def _two_replicas(request, number):
    request.send_file(CONTENT, etag=f'"{number % 2}"')


def _new_etag_each_time(request, number):
    request.send_file(CONTENT, etag=f'"{number}"')


def _compressed(request, number):
    asked = request.headers.get("Range")
    headers = {"Content-Encoding": "gzip", "ETag": '"one"'}
    packed = gzip.compress(CONTENT, 1)
    span = {"Content-Range": f"bytes 0-16383/{len(packed)}"}
    request.reply(206, packed[:16384], headers | span) if asked else request.reply(200, packed, headers)


def _compressed_later(request, number):
    _compressed(request, number) if number else request.send_file(CONTENT)


@pytest.mark.parametrize(
    "answer", [_ranges_only_at_first, _two_replicas, _new_etag_each_time, _compressed, _compressed_later]
)
def test_plain_download_takes_over_where_ranges_do_not_work(answer):
    counter = itertools.count()
    with web_server(lambda request: answer(request, next(counter))) as web:
        assert read(f"{web.url}/a.pt") == EXPECTED
    assert "Range" not in web.log[-1][2]


@pytest.mark.parametrize(
    ("new", "etag"),
    [
        (CONTENT[:600_000] + b"x" + CONTENT[600_001:], lambda number: '"new"'),
        (CONTENT[::-1], lambda number: f'"{number}"'),
        (CONTENT[::-1], lambda number: 'W/"new"'),
        (CONTENT + b"x", lambda number: '"one"'),
    ],
    ids=["where nothing was read yet", "on replicas", "with a weak ETag", "under the same ETag"],
)
def test_replaced_file_is_never_mixed_with_its_successor(new, etag):
    counter = itertools.count()

    def answer(request):
        request.send_file(CONTENT) if (number := next(counter)) < 2 else request.send_file(new, etag(number))

    with web_server(answer) as web, pytest.raises(StoreError, match="replaced while"):
        read(f"{web.url}/a.pt")


@pytest.mark.parametrize("content", [b"", b"small"])
def test_small_file_is_read(content):
    with web_server(lambda request: request.send_file(content)) as web:
        assert locate(f"{web.url}/a.yaml", NO_FENCE).read_bytes(9) == content


def test_identity_has_all_of_the_query_but_a_known_signature():
    with web_server(lambda request: request.send_file(CONTENT)) as web:

        def of(query):
            return identity(f"{web.url}/get?{query}")

        signed = "X-Amz-Date={0}&X-Amz-Signature={0}".format
        assert of(f"versionId=1&{signed(1)}") == of(f"versionId=1&{signed(2)}") != of(f"versionId=2&{signed(1)}")
        assert of("file=a.pt") != of("file=b.pt")
        assert of("token=1") is None
        # As release 1 put them in job keys.
        assert of(signed(1)) == of("sv=1&se=2&sig=3") == f'etag:"one":{MIB}:'
        assert identity(f"{web.url}/get") == f'etag:"one":{MIB}:e3b0c442'


@pytest.mark.parametrize("way", ["/get?file=design_{}", "/latest", "/latest-signed"])
def test_two_files_with_one_etag_are_two_versions(store, way):
    for name in "ab":
        torch.save({"w": torch.full([4], float(ord(name)))}, name)
    wanted = None

    def answer(request):
        if request.path.startswith("/latest"):
            signature = f"?X-Amz-Signature={random.random()}" * request.path.endswith("signed")
            request.reply(302, headers={"Location": f"/files/{wanted}{signature}"})
        else:
            with open(wanted, "rb") as file:
                request.send_file(file.read())

    versions = []
    with web_server(answer) as web:
        for wanted in "aba":
            versions.append(ok("import", web.url + way.format(wanted), "--name", "jasper")["version"])
    assert versions == [1, 2, 1]
