"""Looking at what an export wrote."""

import json
from pathlib import Path

from modelops.registry.artifacts.locate import artifact_location
from modelops.registry.client.store import Store


def tree(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }


def manifest(folder="out"):
    return json.loads((Path(folder) / "manifest.json").read_text())


def run_tree(registry, run_id):
    root = artifact_location(Store.at(registry.uri), registry.client.get_run(run_id).info.artifact_uri)
    return {path: root.child(path).read_bytes(1 << 30) for path in root.files()}


def edit(path, old, new):
    content = Path(path).read_text()
    assert old in content
    Path(path).write_text(content.replace(old, new, 1))


def with_flags(command, *flags):
    """`command` with these flags and values, in place of any that it gives them."""
    kept = list(command)
    for flag in flags:
        if str(flag).startswith("--") and flag in kept:
            del kept[kept.index(flag) : kept.index(flag) + 2]
    return [*kept, *flags]
