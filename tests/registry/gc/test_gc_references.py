"""Every way in which a version can refer to a stored model keeps it, for just as long as that version lives."""

import os
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import mlflow
import pytest
from mlflow.entities import LoggedModelOutput

from modelops.jobs import reclaim
from modelops.registry.client.store import Store
from modelops.registry.gc import references
from tests.registry.gc.support import NOW, Stored, collect, reasons, register
from tests.support.command_line import cli, fails, ok

pytestmark = pytest.mark.slow


def link(target, name="link"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).symlink_to(target)
    return Path(name).absolute()


def output_of_another_run(net):
    run_id = net.client.create_run("0").info.run_id
    net.client.log_outputs(run_id, [LoggedModelOutput(net.model_id, 0)])
    return f"runs:/{run_id}/net"


SOURCES = {
    "logged model": lambda net: f"models:/{net.model_id}",
    "file URI": lambda net: net.uri,
    "file URI with a host and a slash": lambda net: f"file://localhost{net.path}/",
    "path": lambda net: net.path,
    "relative path": lambda net: os.path.relpath(net.path),
    "path with dots": lambda net: f"{net.path}/../artifacts//./",
    "percent-encoded": lambda net: "file://" + "".join(f"%{byte:02X}" for byte in bytes(net.path)),
    "capitals": lambda net: net.uri.upper(),
    "another mount": lambda net: f"/mnt/elsewhere/models/{net.model_id}/artifacts",
    "proxy": lambda net: f"mlflow-artifacts:/1/models/{net.model_id}/artifacts",
    "file inside": lambda net: f"{net.uri}/data/tiny.pt",
    "folder above": lambda net: net.path.parents[1],
    "folder far above": lambda net: net.path.parents[3].as_uri(),
    "link": lambda net: link(net.path),
    "link to a folder above": lambda net: link(net.path.parents[2], "above"),
    "folder with a link": lambda net: link(net.path / "data" / "tiny.pt", "mine/deep/best.pt").parents[1],
    "run": lambda net: f"runs:/{net.run_id}/net",
    "run, inside": lambda net: f"runs:///{net.run_id}/net/data",
    "run that has it as an output": output_of_another_run,
}


@contextmanager
def as_the_global_store():
    """MLflow looks a `models:/m-` source up there."""
    with mock.patch("mlflow.tracking._tracking_service.utils._tracking_uri", Store.at().tracking_uri):
        assert mlflow.get_tracking_uri() == Store.at().tracking_uri
        yield


def assert_kept_only_by(net, name, number=1):
    files = net.files()
    assert files and f"{name}@v{number} refers to it" in reasons(collect())
    assert net.files() == files
    net.client.delete_model_version(name, str(number))
    assert collect()["bytes"] == sum(files.values()) and net.files() == {}


def test_a_source_in_any_spelling(net):
    with as_the_global_store():
        for spelling, source in SOURCES.items():
            register(net.client, source(net), spelling)
    net.delete_version()

    found = references.References([Store.at()], is_partial=False)
    found.read()
    assert {version.name for version in found.to(net.uri, [net.run_id, net.model_id])} == set(SOURCES)
    for spelling in SOURCES.keys() - {"folder with a link"}:
        net.client.delete_registered_model(spelling)
    assert_kept_only_by(net, "folder with a link")


@pytest.mark.parametrize("spelling", ["s3://{}", "s3://{}/artifacts/models/", "S3A://{}//artifacts/./"])
def test_a_prefix_above_it_in_its_bucket(s3_store, bucket, tiny, spelling):
    ok("import", tiny, "--name", "net")
    net = Stored.of(s3_store.client, "net")
    register(net.client, spelling.format(bucket))
    for unrelated in (f"s3://{bucket}/artifacts/mod", f"s3://{bucket}-2/artifacts", f"gs://{bucket}/artifacts"):
        register(net.client, unrelated, "unrelated")
    net.delete_version()
    assert_kept_only_by(net, "other")


@pytest.mark.parametrize(
    "above",
    [
        "mlflow-artifacts:/",
        "mlflow-artifacts://host:80/7/models",
        "https://host/a/api/2.0/mlflow-artifacts/artifacts/7/",
    ],
)
def test_a_folder_above_it_behind_the_proxy(store, above):
    register(store.client, above)
    register(store.client, "mlflow-artifacts:/70", "unrelated")
    found = references.References([Store.at()], is_partial=False)
    found.read()
    assert [version.ref for version in found.to("mlflow-artifacts:/7/models/m-1/artifacts", [])] == ["other@v1"]


def test_a_version_that_names_only_its_run(net):
    register(net.client, "s3://somewhere/else", run_id=net.run_id)
    net.delete_version()
    assert_kept_only_by(net, "other")


def test_a_version_that_was_tagged_as_a_prompt_which_searches_leave_out(net):
    net.client.set_model_version_tag("net", "1", "mlflow.prompt.is_prompt", "true")
    assert net.client.search_model_versions() == []
    assert collect()["in_use"] == 1 and net.files()


def test_sources_that_lead_elsewhere_or_nowhere_keep_nothing(net, tmp_path):
    link("loop", "loop")
    odd = [f"runs:/{'0' * 32}/gone", "dummy", tmp_path, f"{net.path.parents[1]}-old", "file:"]
    for source in odd:
        register(net.client, source)
    net.delete_version()
    assert collect()["unused"] and net.files() == {}


def test_a_copy_of_a_deleted_version_still_verifies(net):
    net.client.copy_model_version("models:/net/1", "copy")
    net.client.delete_registered_model("net")
    assert collect()["unused"] == [] and ok("verify", "copy@v1")["ok"]
    assert_kept_only_by(net, "copy")


def test_a_bare_copy_of_a_copy_whose_originals_name_now_means_another_version(net):
    register(net.client, net.uri, "first")
    register(net.client, "models:/first/1", "second")
    register(net.client, "models:/second/1", "third")
    for name in ("net", "first", "second"):
        net.client.delete_registered_model(name)
    register(net.client, "s3://somewhere/else", "second")
    net.client.rename_registered_model("third", "it's renamed")
    assert_kept_only_by(net, "it's renamed")


def test_a_renamed_model_and_an_archived_version(net):
    net.client.rename_registered_model("net", "renamed")
    with pytest.warns(FutureWarning):
        net.client.transition_model_version_stage("renamed", "1", "Archived")
    assert collect()["in_use"] == 1 and ok("verify", "renamed@v1")["ok"]


@pytest.mark.parametrize("moment", ["why_not_here", "catch_up"])
def test_a_version_registered_while_gc_runs(net, moment):
    """While it measures, and just before its last look."""
    net.delete_version()
    owner = references.References if moment == "catch_up" else reclaim
    real = getattr(owner, moment)
    with mock.patch.object(owner, moment, lambda *args: (register(net.client, net.uri), real(*args))[1]):
        reply = collect()
    assert "other@v1 refers to it" in reasons(reply) and ok("verify", "other@v1")["ok"]


def test_a_version_registered_during_the_deletion_itself_is_named_with_exit_3(net):
    net.delete_version()
    real = reclaim.delete_holding
    with mock.patch.object(reclaim, "delete_holding", lambda held: (register(net.client, net.uri), real(held))):
        assert "as other@v1" in fails(3, *NOW, "--yes")


@contextmanager
def pages_of_one(client, between):
    """Version searches go a version at a time, and `between` is called after each page."""
    real = type(client).search_model_versions

    def search(self, condition="", max_results=None, order_by=None, page_token=None):
        page = real(self, condition, 1, order_by, page_token)
        between(page)
        return page

    with mock.patch.object(type(client), "search_model_versions", search):
        yield


def test_a_version_that_a_deletion_shifts_off_the_pages_is_still_seen(net):
    doomed = [register(net.client, "s3://somewhere/else", "a") for _ in range(2)]
    register(net.client, net.uri, "b")
    net.delete_version()

    def delete_the_last_before_it(page):
        if doomed and [(found.name, found.version) for found in page] == [("a", doomed[-1].version)]:
            net.client.delete_model_version("a", doomed.pop().version)

    with pages_of_one(net.client, delete_the_last_before_it):
        assert "b@v1 refers to it" in reasons(ok(*NOW))
    assert doomed == []


def test_a_copy_that_is_renamed_whenever_it_is_listed_stops_gc(net):
    register(net.client, net.uri, "first")
    register(net.client, "models:/first/1", "copy")
    for name in ("net", "first"):
        net.client.delete_registered_model(name)

    def rename(page):
        for found in page:
            net.client.rename_registered_model(found.name, f"{found.name}x")

    with pages_of_one(net.client, rename):
        assert cli(*NOW, "--yes").code == 4
    assert net.files()
