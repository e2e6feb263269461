import os
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from modelops.base.errors import InputError
from modelops.jobs.source.resolve import resolve
from modelops.registry.client.store import Store
from modelops.storage.fence import Fence
from modelops.storage.locate import locate


@pytest.mark.parametrize(
    "place", ["s3://models/team/a.pt", "s3://models/team", "/data/in/x/../a.pt", "file:///data/in/a"]
)
def test_place_within_a_prefix_is_allowed_only_by_that_prefix(place):
    Fence(["s3://models/team/", "file:///data/in"]).require_inside(place)
    with pytest.raises(InputError, match="outside"):
        Fence(["s3://models/team2", "/data/i"]).require_inside(place)


@pytest.mark.parametrize(
    "place", ["s3://models/team/../a", "s3://models/team/%2e%2e/a", "s3://models-2/team/a", "/data/in/../a"]
)
def test_path_cannot_climb_out(place):
    with pytest.raises(InputError, match="outside"):
        Fence(["s3://models/team", "/data/in"]).require_inside(place)


@pytest.mark.parametrize("scheme", ["wasbs", "abfss"])
def test_azure_container_is_part_of_the_place(scheme):
    fence = Fence([f"{scheme}://models@team.blob.core.windows.net/in"])
    fence.require_inside(f"{scheme}://models@team.blob.core.windows.net/in/a.pt")
    with pytest.raises(InputError, match=f"{scheme}://private@team.* is outside"):
        fence.require_inside(f"{scheme}://private@team.blob.core.windows.net/in/a.pt")


def test_user_is_not_part_of_the_place():
    assert Fence(["https://models.example/in"]).allows("https://me:secret@models.example/in/a.pt")


@pytest.mark.parametrize("user", ["me:secret@", "me:secret@models@"])
def test_password_in_an_azure_uri_is_not_shown(user):
    with pytest.raises(InputError, match=r"^wasbs://team\.example/a is outside"):
        Fence([]).require_inside(f"wasbs://{user}team.example/a")


def test_link_cannot_lead_out(tmp_path):
    Path("inside").mkdir()
    Path("inside/own").write_text("own")
    Path("private").write_text("private")
    os.symlink(tmp_path / "private", "inside/link")
    folder = locate("inside", Fence([str(tmp_path / "inside")]))
    assert folder.child("own").read_bytes(9) == b"own"
    with pytest.raises(InputError, match="outside"):
        folder.child("link").read_bytes(9)


def test_redirect_cannot_lead_out():
    asked = []

    class Redirect(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(302)
            self.send_header("Location", "/private/a.pt")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Redirect) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        public = f"http://127.0.0.1:{web.server_port}/public"
        with pytest.raises(InputError, match="outside"):
            locate(f"{public}/a.pt", Fence([public])).open()
        web.shutdown()
    assert asked == ["/public/a.pt"]


def test_a_fenced_store_stays_fenced_in_another_thread(tmp_path):
    fenced = Store.at().within([str(tmp_path / "inside")])
    with ThreadPoolExecutor(1) as pool, pytest.raises(InputError, match="outside"):
        pool.submit(resolve, fenced, "private").result()
