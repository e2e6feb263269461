"""`gc` deletes only in the store that made the files, and only where it can see every version."""

import json
import shutil
import uuid
from dataclasses import replace
from pathlib import Path

import pytest

import modelops
from modelops.base.errors import InputError
from modelops.registry.client.store import Store
from modelops.registry.client.visibility import why_partial
from modelops.registry.gc.holdings import find_holdings, why_not_here
from modelops.registry.publish.attempts import disown_runs
from tests.conftest import Registry
from tests.registry.gc.support import NOW, Stored, collect, files_in, reasons, register
from tests.support.command_line import cli, ok
from tests.support.small_server import small_server
from tests.support.team import ADMIN

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("is_release_1", [False, True])
@pytest.mark.parametrize("is_beside", [False, True])
def test_a_copy_never_deletes_the_originals_files(net, is_release_1, is_beside, request, tmp_path):
    if is_release_1:
        net.client.delete_tag(net.run_id, "modelops.database")
    path = (Store.at().database.parent if is_beside else tmp_path) / f"{tmp_path.name}.db"
    copy = Registry(f"sqlite:///{shutil.copy(Store.at().database, path)}", "net")
    request.addfinalizer(path.unlink)
    copy.client.delete_registered_model("net")

    reply = collect("--tracking-uri", copy.uri)

    assert reply["unused"] == [] and ("does not record" if is_release_1 else "it was made in") in reasons(reply)
    assert ok("verify", "net@v1")["ok"]


def test_a_served_copy_leaves_what_the_original_uses_and_with_ui_all_that_it_inherited(net):
    net.client.delete_tag(net.run_id, "modelops.database")
    server = Store.at("http://127.0.0.1:9")

    def reason_for_a_client():
        [held], _ = find_holdings(Store.at())
        return why_not_here(replace(held, run=replace(held.run, store=server)), [server])

    assert f"{Store.at().database} may use it" in reason_for_a_client()
    net.delete_version()
    assert reason_for_a_client() is None
    disown_runs(Store.at())
    assert "copied from" in reason_for_a_client()


def test_files_on_a_disk_that_this_machine_lacks_are_not_taken_for_deleted(net, tmp_path):
    net.delete_version()
    net.path.parents[1].rename(tmp_path / "unmounted")
    assert "is not on this machine" in reasons(collect())
    assert net.client.get_logged_model(net.model_id)


def test_a_registry_that_is_elsewhere_is_read_or_else_its_models_are_spared(store, tiny, empty_database, monkeypatch):
    uri = f"sqlite:///{Path(shutil.copy(empty_database, 'registry.db')).absolute()}"
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", uri)
    ok("import", tiny, "--name", "net")
    net = Stored.of(Registry(uri, "net").client, "net")

    assert collect()["in_use"] == collect("--tracking-uri", store.uri)["in_use"] == 1
    with monkeypatch.context() as patch:
        patch.delenv("MLFLOW_REGISTRY_URI")
        assert "set MLFLOW_REGISTRY_URI to that" in reasons(collect())
    net.delete_version()
    register(store.client, net.uri)
    assert "other@v1 refers to it" in reasons(collect())
    store.client.delete_registered_model("other")
    assert collect()["unused"] and net.files() == {}


def test_only_an_admin_or_the_database_may_delete_on_a_server_with_authentication(team, tiny):
    ana, bob, name = team.new_user("ana"), team.new_user("bob"), f"net-{uuid.uuid4().hex[:8]}"
    with team.logged_in(ana, experiment=name):
        ok("import", tiny, "--name", name)
        net = Stored.of(team.client, name)
        team.grant(bob, "READ", model=name, experiment_id=team.client.get_run(net.run_id).info.experiment_id)
    with team.logged_in(bob):
        team.client.copy_model_version(f"models:/{name}/1", f"{name}-private")
    with team.logged_in(ana):
        net.delete_version()
        assert "may be wrong" in ok(*NOW)["warnings"][0]
        ran = cli(*NOW, "--yes", "--json")
        assert (ran.code, ran.json["deleted"]) == (2, False) and f"{ana} is not an admin" in ran.json["error"]
        assert [folder["model_id"] for folder in ran.json["unused"]] == [net.model_id]
        with pytest.raises(InputError, match="nothing was deleted"):
            modelops.gc(older_than="0", yes=True)
    with team.logged_in(ADMIN):
        assert f"{name}-private@v1 refers to it" in reasons(collect())
        team.client.delete_registered_model(f"{name}-private")
        assert "behind the server's proxy" in reasons(collect("--tracking-uri", team.database_url))
        assert files_in(net.uri)
        collect()
        assert files_in(net.uri) == {}


def test_a_postgresql_uri_may_delete_without_a_log_in(team, tiny, tmp_path, monkeypatch):
    direct = Registry(team.database_url, f"net-{uuid.uuid4().hex[:8]}")
    direct.client.create_experiment(direct.name, (tmp_path / "files").as_uri())
    monkeypatch.setenv("MLFLOW_TRACKING_URI", direct.uri)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", direct.name)
    ok("import", tiny, "--name", direct.name)
    net = Stored.of(direct.client, direct.name)
    collect()
    assert net.files()
    direct.client.delete_registered_model(direct.name)
    collect()
    assert net.files() == {}


@pytest.mark.parametrize(
    ("current_user", "anonymous_search", "is_whole"),
    [
        ((404, "<html>"), (200, "{}"), True),
        ((404, "<html>"), (401, "log in"), False),
        ((404, "<html>"), (302, ""), False),
        ((404, "<html>"), (200, "<form>"), False),
        ((200, "<html>"), (200, "{}"), False),
        ((403, "{}"), (200, "{}"), False),
        ((200, json.dumps({"user": {"username": "ana", "is_admin": "false"}})), (200, "{}"), False),
    ],
)
def test_a_server_that_does_not_name_its_user_counts_as_open_only_if_it_answers_anyone(
    current_user, anonymous_search, is_whole, monkeypatch, tmp_path
):
    def answer(request):
        if "users/current" in request.path:
            return current_user
        return (200, "{}") if "Authorization" in request.headers else anonymous_search

    (tmp_path / "netrc").write_text("machine 127.0.0.1 login ana password made-up\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with small_server(answer) as url:
        assert (why_partial(Store.at(url.replace("//", "//ana:made-up@"))) is None) == is_whole
