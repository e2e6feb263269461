"""What an experiment folder brings along, and what a job leaves stale in it."""

import shutil
from pathlib import Path

import yaml

from tests.families.diffsinger.singers import drop_in_folder, experiment, release, saved_config
from tests.support.command_line import ok

NAMES = {"alto": 0, "bass": 1, "mezzo": 2, "tenor": 3, "treble": 4}
CONFIG = {"datasets": [{"speaker": "alto", "spk_id": 0}, {"speaker": "bass", "spk_id": 1}]}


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
