"""Reviewing lineage in MLflow's own UI, in a real browser. Set SCREENSHOTS to a folder to keep pictures."""

import os
import re
import shutil
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import pytest
import torch
from playwright.sync_api import expect, sync_playwright

from examples import make_stylegan
from modelops.storage.s3.client import s3_client
from tests.conftest import Registry
from tests.support import servers
from tests.support.command_line import fails, ok
from tests.support.team import PASSWORD

expect.set_options(timeout=30_000)


@pytest.fixture
def page(server):
    with browsing() as opened:
        yield opened


@contextmanager
def browsing(**options):
    chromium = servers.program("chromium")
    with sync_playwright() as playwright:
        arguments = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = playwright.chromium.launch(executable_path=chromium, args=arguments)
        context = browser.new_context(viewport={"width": 1280, "height": 1000}, **options)
        context.set_default_timeout(60_000)
        context.add_init_script("localStorage.setItem('mlflow.assistant.fab.autoOpenedOnFirstLoad_v1', 'true')")
        yield context.new_page()
        browser.close()


def follow(page, name):
    """Click a link in a description, which opens a new tab."""
    with page.context.expect_page() as opened:
        page.get_by_role("link", name=name, exact=True).last.click()
    page.close()
    return opened.value


def keep_picture(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.wait_for_timeout(1500)
        page.screenshot(path=Path(folder) / f"{name}.png")


@pytest.mark.parametrize("name", ["jasper", "__init__ <b>it's *a* [x](y) @ana #1 | 100%?"], ids=["plain", "awkward"])
def test_reviewer_clicks_from_child_to_parent_to_child_to_run_to_report(server, page, jasper_v1, name):
    label = "plain" if name == "jasper" else "awkward"
    if label == "plain":  # with plain files, as `modelops ui` serves them. The other tests go through the proxy.
        server.client.create_experiment(server.name, Path("mlruns").resolve().as_uri())
    ok("import", jasper_v1, "--name", name, "--with", "jasper.toml")
    server.client.update_model_version(name, "1", "Trained on **tones** by the speech team.")
    ok("transform", "--model", f"{name}@v1", "--to", "v2", "--alias", "candidate")
    summary = "Converted to jasper:v2. 7 checks passed."

    page.goto(f"{server.uri}/#/models/{quote(name.replace('%', '%25'), safe='')}/versions/2")
    expect(page.get_by_text(summary)).to_be_visible()
    expect(page.get_by_role("row").filter(has_text="no new NaN")).to_contain_text("passed")
    expect(page.get_by_role("row").filter(has_text="parameters")).to_contain_text("104,797")
    page.wait_for_function("document.querySelector('img[src*=ancestry]')?.naturalWidth > 0")
    keep_picture(page, f"{label}-child")

    page = follow(page, f"{name}@v1")
    expect(page.get_by_text("by the speech team.")).to_be_visible()
    keep_picture(page, f"{label}-parent")
    page = follow(page, f"{name}@v2")
    expect(page.get_by_text(summary)).to_be_visible()

    page = follow(page, "Run")
    for direction, number in (("Input", 1), ("Output", 2)):
        expect(page.get_by_role("row").filter(has_text=direction)).to_contain_text(re.compile(f"v{number}"))
    expect(page.get_by_text("modelops.command")).to_be_visible()
    keep_picture(page, f"{label}-run")

    with page.context.new_page() as logged_model:
        run = server.runs()[-1]
        model_id = server.client.get_run(run.info.run_id).outputs.model_outputs[0].model_id
        logged_model.goto(f"{server.uri}/#/experiments/{run.info.experiment_id}/models/{model_id}")
        expect(logged_model.locator("a[href$='/versions/2']").first).to_be_visible()
        keep_picture(logged_model, f"{label}-logged-model")

    page = follow(page, "Report")
    expect(page.get_by_role("heading", name=f"{name}@v2: jasper-v1-to-v2").last).to_be_visible()
    expect(page.get_by_role("row").filter(has_text="jasper_encoder.encoder.#").first).to_contain_text("54 tensors")
    keep_picture(page, f"{label}-report")
    ledger = page.request.get(page.get_by_role("link", name="ledger.json").evaluate("link => link.href"))
    assert ledger.json()["columns"][0] == "kind"
    page.get_by_text("ledger.json").first.click()
    expect(page.get_by_text("state_dict/encoder.layers.0.conv.0.weight").first).to_be_visible()
    keep_picture(page, f"{label}-ledger")


def test_failed_check_leaves_a_readable_report(server, page, jasper_v1):
    Path("jasper.toml").write_text(Path("jasper.toml").read_text().replace('"z", ', ""))
    fails(3, "transform", "--model", jasper_v1, "--with", "jasper.toml", "--name", server.name)
    (run,) = server.runs()
    page.goto(f"{server.uri}/#/experiments/{run.info.experiment_id}/runs/{run.info.run_id}/artifacts/report.md")
    expect(page.get_by_text("No version was made: 1 check failed.")).to_be_visible()
    expect(page.get_by_role("row").filter(has_text="failed").first).to_contain_text("27 labels and a blank")
    keep_picture(page, "failed-report")


def test_pages_tell_of_failures_evaluations_and_exports_and_survive_a_renaming(server, page, jasper_v1):
    name, child = server.name, f"{server.name}-small"
    Path("checks.py").write_text("import os\ndef size(path): return {'megabytes': os.path.getsize(path) / 1e6}")
    torch.save({"outputs": [torch.rand(80, 8, 3)], "reference": [torch.rand(80, 8, 3)]}, "poses.pt")
    ok("import", jasper_v1, "--name", name, "--with", "jasper.toml")
    convert = ("transform", "--model", f"{name}@v1", "--to", "v2")
    fails(3, *convert, "--require", "parameters<=1")
    ok(*convert)
    ok(*convert, "--eval", "checks.py:size")
    exported = ok("export", "poses", "poses.pt", "--model", f"{name}@v1")
    ok("transform", "--model", f"{name}@v2", "--apply", "strip-training-state")
    ok(
        "transform",
        "--model",
        f"{name}@v3",
        "--apply",
        "average",
        "--other",
        f"{name}@v2",
        "--apply",
        "cast",
        "--dtype",
        "bfloat16",
        "--name",
        child,
    )

    page.goto(f"{server.uri}/#/models/{name}")
    expect(page.get_by_text("Stripped training state.")).to_be_visible()
    keep_picture(page, "versions")
    page.goto(f"{server.uri}/#/models/{name}/versions/2")
    expect(page.get_by_role("listitem").filter(has_text="checks.py:size")).to_contain_text("megabytes")
    keep_picture(page, "evaluated")
    page.goto(f"{server.uri}/#/models/{name}/versions/1")
    expect(page.get_by_role("listitem").filter(has_text="poses export")).to_contain_text("chunk_frames")
    expect(page.get_by_role("listitem").filter(has_text="parameters<=1")).to_contain_text("parameters is 104,797")
    keep_picture(page, "failures")
    page = follow(page, "jasper-v1-to-v2")
    expect(page.get_by_text("No version was made: 1 check failed.")).to_be_visible()

    page.goto(f"{server.uri}/#/runs/{exported['run_id']}?workflowType=machine_learning")
    expect(page.get_by_role("link", name=f"{name}@v1", exact=True).last).to_be_visible()
    keep_picture(page, "export")
    page = follow(page, "Preview")
    page.wait_for_function("[...document.images].some(image => image.src.startsWith('blob:') && image.naturalWidth)")

    server.client.rename_registered_model(name, f"{name}-old")
    page.goto(f"{server.uri}/#/models/{child}/versions/1")
    expect(page.get_by_text("cast to bfloat16")).to_be_visible()
    keep_picture(page, "merged")
    page = follow(page, "run")
    expect(page.get_by_text(f"{name}-old").first).to_be_visible()


@pytest.fixture
def behind_the_proxy(bucket, s3_endpoint, empty_database, tmp_path_factory, monkeypatch):
    """A server that keeps its files on S3, and gives them to the browser through its proxy."""
    shutil.copy(empty_database, folder := tmp_path_factory.mktemp("proxy"))
    s3 = s3_client()
    with servers.mlflow_server(folder, destination=f"s3://{bucket}") as url:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
        yield Registry(url, "faces"), {}
    assert any(item["Key"].endswith("samples.png") for item in s3.list_objects_v2(Bucket=bucket)["Contents"])


@pytest.fixture
def with_a_login(team):
    user = team.new_user()
    with team.logged_in(user, experiment=user):
        yield Registry(team.url, f"faces-{user}"), {"http_credentials": {"username": user, "password": PASSWORD}}


def wait_for_picture(page, address):
    page.wait_for_function(
        "address => [...document.images].some(image => image.src.includes(address) && image.naturalWidth)", arg=address
    )


@pytest.mark.server
@pytest.mark.parametrize("place", ["behind_the_proxy", "with_a_login"])
def test_pictures_render_on_the_page_and_in_the_report(place, request):
    servers.program("chromium")
    registry, options = request.getfixturevalue(place)
    name = registry.name
    make_stylegan.save(make_stylegan.networks(**make_stylegan.SMALL), Path("stylegan2.pkl"))
    made = ok("transform", "--model", "stylegan2.pkl", "--to", "pytorch", "--samples", 1, "--name", name)
    fails(3, "transform", "--model", f"{name}@v1", "--samples", 2, "--require", "tensors<1")
    failed = registry.runs()[-1].info.run_id

    with browsing(**options) as page:
        page.goto(f"{registry.uri}/#/models/{name}/versions/1")
        wait_for_picture(page, "ancestry.svg")
        wait_for_picture(page, f"samples.png&run_uuid={made['run_id']}")
        expect(page.get_by_role("listitem").filter(has_text="2 samples")).to_contain_text("requires tensors<1")
        assert failed in page.get_by_role("link", name="2 samples").get_attribute("href")
        keep_picture(page, f"{place}-page")
        page = follow(page, "Report")
        expect(page.get_by_role("link", name="samples.png")).to_be_visible()
        wait_for_picture(page, f"samples.png&run_uuid={made['run_id']}")
        expect(page.get_by_text("get-artifact")).to_have_count(0)
        keep_picture(page, f"{place}-report")
