"""Single attempts, called directly so that the test decides their order."""

import itertools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from examples import make_features, make_poses
from modelops.registry.client.hook_tags import HookOutcome, outcomes
from modelops.registry.client.store import Store
from modelops.registry.client.versions import Version, find_version
from registry_hooks.jobs import attempt
from registry_hooks.queue import Task
from registry_hooks.rules_file import read_rules
from tests.registry_hooks.support import MIGRATE, holder, register, write_rules
from tests.support.cases import case
from tests.support.command_line import ok

pytestmark = pytest.mark.slow

REFUSED = "outside the places that this job may read"


@pytest.fixture
def run(store, queue):
    def run(version, rule="migrate"):
        return attempt(Store.at(), read_rules("rules.yaml"), Task.of(rule, version))

    write_rules(MIGRATE)
    return run


def result_of(outcome):
    name, _, number = outcome.result.rpartition("@v")
    return find_version(Store.at(), name, int(number))


def test_a_repeated_job_gives_one_version(run, store, jasper_v1):
    source = register(store.client, "jasper", jasper_v1)

    assert [(found.status, found.result) for found in (run(source), run(source))] == [
        ("created", "jasper@v2"),
        ("reused", "jasper@v2"),
    ]


def test_an_older_source_never_takes_the_alias_from_a_newer_one(run, store, jasper_v1):
    old, middle, new = (register(store.client, "jasper", jasper_v1) for _ in range(3))

    assert (run(middle).result, holder(store, "candidate")) == ("jasper@v4", 4)
    assert (run(new).result, holder(store, "candidate")) == ("jasper@v5", 5)
    late = run(old)

    assert (late.result, holder(store, "candidate")) == ("jasper@v6", 5)
    assert late.reason == "'candidate' stays on jasper@v5, whose source is newer."


def test_jobs_at_the_same_time_leave_the_alias_on_the_newest_source(run, store, jasper_v1):
    sources = [register(store.client, "jasper", jasper_v1) for _ in range(4)]

    with ThreadPoolExecutor(4) as pool:
        ended = list(pool.map(run, reversed(sources)))

    assert [found.status for found in ended] == ["created"] * 4
    assert f"jasper@v{holder(store, 'candidate')}" == ended[0].result


def test_a_version_made_by_hand_counts_as_new_as_its_parent(run, store, jasper_v1):
    old, middle, new = (register(store.client, "jasper", jasper_v1) for _ in range(3))
    ok("transform", "--model", middle.ref, "--alias", "candidate")

    run(old)
    assert holder(store, "candidate") == 4
    assert (run(new).result, holder(store, "candidate")) == ("jasper@v6", 6)


def test_the_first_source_of_a_chain_decides_who_gets_the_alias(run, store, jasper_v1):
    halve = "  - {name: halve, model: jasper, steps: [{step: cast, with: {dtype: float16}}], alias: small}"
    write_rules(MIGRATE + halve)
    old, new = (register(store.client, "jasper", jasper_v1) for _ in range(2))
    from_new, from_old = result_of(run(new)), result_of(run(old))

    assert [run(version, "halve").result for version in (from_new, from_old)] == ["jasper@v5", "jasper@v6"]
    assert holder(store, "small") == 5


def test_a_job_for_a_number_that_has_been_reused_does_nothing(run, store, jasper_v1):
    gone = register(store.client, "jasper", jasper_v1)
    store.client.delete_registered_model("jasper")
    assert run(gone).status == "skipped"
    register(store.client, "jasper", jasper_v1)

    assert (run(gone).status, store.versions()) == ("skipped", [1])


def test_a_rule_measures_and_gates_on_behaviour(run, store):
    folder = case("jasper", "tones_trained")
    lines = [{"audio_filepath": str(folder / "utt0.wav"), "text": "words that it does not say"}]
    Path("dev.jsonl").write_text("\n".join(map(json.dumps, lines)))
    ok("import", folder / "input.pt", "--name", "jasper", "--with", folder / "v1.toml")
    source = find_version(Store.at(), "jasper", 1)

    write_rules(MIGRATE + "    eval: dev.jsonl\n    require: wer<=0.05\n")
    failed = run(source)
    assert (failed.exit_code, store.versions()) == (3, [1])
    assert "wer is 1" in failed.reason

    write_rules(MIGRATE + "    steps: [{step: cast, with: {dtype: float16}}]\n    drift: true\n")
    assert store.client.get_run(run(source).run_id).data.metrics["drift.max_abs"] > 0


def test_a_rule_exports_poses_once_as_a_run_tied_to_the_version(run, store):
    write_rules("rules: [{name: poses, model: signs, export: poses, file: outputs.pt, with: {chunk-frames: 32}}]")
    source = register(store.client, "signs", make_poses.write("."))

    first, second = run(source, "poses"), run(source, "poses")

    assert (first.status, second.status, second.run_id) == ("created", "reused", first.run_id)
    assert store.client.get_run(first.run_id).data.params["chunk_frames"] == "32"
    assert first.run_id in store.client.get_model_version("signs", "1").description
    assert store.versions("signs") == [1]


def test_a_features_recipe_cannot_lead_out_of_the_allowed_places(run, store, tmp_path):
    write_rules("rules: [{name: batches, model: lstm, export: features, with: {batchsize: 2}}]")
    make_features.write("recipe")
    files = list(Path("recipe").iterdir())
    assert run(register(store.client, "lstm", files), "batches").status == "created"

    [scp] = Path("recipe").rglob("*.scp")
    scp.write_text(scp.read_text().replace(" ", f" {tmp_path}/recipe/"))

    assert REFUSED in run(register(store.client, "lstm", files), "batches").reason


def test_a_file_outside_the_registry_is_read_only_once_it_is_allowed(run, store, jasper_v1, tmp_path):
    for folder in ("incoming", "incoming-not"):
        Path(folder).mkdir()
        shutil.copy(jasper_v1, folder)
    Path("incoming/link.pt").symlink_to(jasper_v1)
    allowed = register(store.client, "jasper", source=tmp_path / "incoming/jasper.pt")
    assert REFUSED in run(allowed).reason
    write_rules(MIGRATE + "allow_sources: [incoming]")

    for place in (jasper_v1, jasper_v1.as_uri(), "incoming-not/jasper.pt", "incoming/../jasper.pt", "incoming/link.pt"):
        version = register(store.client, "jasper", source=place if "://" in str(place) else tmp_path / place)
        assert REFUSED in run(version).reason
        assert REFUSED in outcomes(find_version(Store.at(), "jasper", version.number))["migrate"].reason
    assert run(allowed).status == "created"


def test_no_url_is_fetched_for_a_version(run, store, closed_port):
    host = f"127.0.0.1:{closed_port}"
    urls = [
        f"http://{host}/x.pt",
        f"http://{host}/api/2.0/mlflow-artifacts/artifacts/x",
        f"mlflow-artifacts://{host}/x",
    ]

    for url in (*urls, f"ftp://{host}/x.pt", "s3://not-ours/x.pt"):
        assert REFUSED in run(register(store.client, "jasper", source=url)).reason


def test_a_result_in_another_experiments_folder_is_reused(run, store, jasper_v1, tmp_path, monkeypatch):
    source = register(store.client, "jasper", jasper_v1)
    store.client.create_experiment("elsewhere", (tmp_path / "elsewhere").as_uri())
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_EXPERIMENT_NAME", "elsewhere")
        ok("transform", "--model", "jasper@v1", "--to", "v2")
    outcome = run(source)
    assert (outcome.status, outcome.result, holder(store, "candidate")) == ("reused", "jasper@v2", 2)


def test_an_experiment_vouches_for_its_runs_but_not_for_its_location(run, store, jasper_v1, tmp_path, closed_port):
    local = store.client.create_experiment("anyone can make this", tmp_path.as_uri())
    store.client.create_experiment("modelops", tmp_path.as_uri())
    remote = store.client.create_experiment("and this", f"http://127.0.0.1:{closed_port}/files")
    linked, away = store.client.create_run(local).info, store.client.create_run(remote).info
    (tmp_path / linked.run_id).mkdir()
    (tmp_path / linked.run_id / "artifacts").symlink_to(tmp_path)

    for source in (jasper_v1, f"runs:/{linked.run_id}/jasper.pt", f"runs:/{away.run_id}/x.pt"):
        assert REFUSED in run(register(store.client, "jasper", source=source)).reason
    assert run(register(store.client, "jasper", jasper_v1, experiment=local)).status == "created"


def test_a_run_in_a_bucket_is_the_registrys_own(run, s3_store, bucket, jasper_v1):
    experiment = s3_store.client.create_experiment("training", f"s3://{bucket}/training")

    assert run(register(s3_store.client, "jasper", jasper_v1, experiment=experiment)).status == "created"


def test_outcomes_of_format_1_stay_readable_and_spoilt_ones_are_passed_over():
    version = Version("jasper", 1, "s3://b/x.pt", None, {}, "", 1)
    stored = {"status": "created", "result": "jasper@v2", "rule_key": "a", "format": 1, "source_id": version.id}
    values = [json.dumps(stored), "by hand", "[]", json.dumps({**stored, "source_id": "another"})]
    tags = dict(zip((f"modelops.hook.rule{n}" for n in itertools.count()), values, strict=False))

    assert outcomes(Version("jasper", 1, "s3://b/x.pt", None, tags, "", 1)) == {
        "rule0": HookOutcome("created", "jasper@v2", rule_key="a")
    }
