"""What an experiment folder brings along, and what a job leaves stale in it."""

import shutil
from pathlib import Path

import yaml

from tests.families.diffsinger.singers import drop_in_folder, experiment, release, saved_config
from tests.support.command_line import fails, ok

NAMES = {"alto": 0, "bass": 1, "mezzo": 2, "tenor": 3, "treble": 4}
CONFIG = {"datasets": [{"speaker": "alto", "spk_id": 0}, {"speaker": "bass", "spk_id": 1}]}
IN_PLACE = ("--output", "singer/model.ckpt", "--overwrite", "--apply", "spk-embed")


def test_a_folder_brings_a_config_for_what_it_holds():
    experiment(release(), NAMES, {"config_acoustic.yaml": CONFIG, "notes.yaml": {"speakers": ["bass"]}})
    Path("singer/other.yaml").write_bytes(b"caf\xe9: [")
    drop_in_folder("--drop", "bass")
    assert saved_config("config_acoustic.yaml") == {"datasets": CONFIG["datasets"][:1]}
    assert saved_config("notes.yaml") == {"speakers": ["bass"]}


def test_an_import_made_before_a_config_was_found_still_replays(store):
    experiment(release(), NAMES, {})
    ok("import", "singer", "--name", "singer")
    Path("singer/config_acoustic.yaml").write_text(yaml.safe_dump(CONFIG))
    assert ok("verify", "singer@v1", "--replay")["ok"]
    assert ok("import", "singer", "--name", "singer")["status"] == "created"
    assert ok("verify", "singer@v2", "--replay")["ok"]


def test_a_folder_with_the_trainers_config_brings_no_other(store):
    experiment(release(), NAMES, {"config.yaml": CONFIG})
    ok("import", "singer", "--name", "singer")
    shutil.copy("singer/config.yaml", "singer/config_acoustic.yaml")
    assert ok("import", "singer", "--name", "singer")["status"] == "reused"


def test_an_edit_in_place_may_not_leave_the_files_beside_it_stale():
    experiment(release(), NAMES, {"config.yaml": CONFIG})
    command = ("transform", "--model", "singer", *IN_PLACE, "--drop", "bass")
    message = fails(3, *command)
    assert all(f"singer/{name} would be out of date" in message for name in ("config.yaml", "spk_map.json"))
    ok(*command, "--accept", "sidecars")
    assert "bass" not in Path("singer/model.ckpt.sidecars/spk_map.json").read_text()


def test_a_map_that_the_job_never_saw_is_stale_too():
    experiment(release(), NAMES, {})
    command = ("transform", "--model", "singer/model.ckpt", "--apply", "spk-embed", "--drop", 1, "--output")
    assert "--accept sidecars" in fails(3, *command, "singer/model.ckpt", "--overwrite")
    assert "--with singer/spk_map.json" in ok(*command, "singer/release.ckpt")["warnings"][0]
