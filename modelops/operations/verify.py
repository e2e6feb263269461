"""`modelops verify`: whether a version's stored bytes are still what was recorded, and can be derived again."""

import glob
from contextlib import closing
from dataclasses import replace

from modelops.core.errors import CheckError, InputError, MissingError
from modelops.core.findings import Check, failures_in
from modelops.core.ledger import Contents
from modelops.core.manifest import Manifest
from modelops.core.plan import Call, make_plan
from modelops.core.record import Record
from modelops.core.runner import apply_plan
from modelops.core.tensor_stream import scan
from modelops.core.text import some
from modelops.formats.folders.sharding import Repack
from modelops.pipeline.integrity import is_intact_import
from modelops.pipeline.packing import package
from modelops.pipeline.plugins import catalogue
from modelops.pipeline.resolve import RefLike, resolve
from modelops.pipeline.source import Source, open_source
from modelops.pipeline.verification import Verification, verify_origin
from modelops.registry.lineage import find_ancestor
from modelops.registry.model_folder import ModelFolder
from modelops.registry.store import Store


def verify(
    ref: RefLike, *, replay: bool = False, file: str | None = None, tracking_uri: str | None = None
) -> Verification:
    """Read every stored file against what was recorded. With `replay`, also derive the version again from its parent.

    Damage is reported in the result, not raised.
    """
    store = Store.at(tracking_uri)
    with closing(resolve(store, ref)) as origin:
        result = verify_origin(origin, file)
        if not replay:
            return result
        try:
            if origin.stored is None:
                raise InputError(
                    f"modelops did not make {origin.label}, so there are no steps to replay.", "leave --replay out."
                )
            problems, warnings = _replay(store, origin.stored)
        except (CheckError, MissingError) as error:
            problems, warnings = [error.message], []
    check = Check.of("replaying the recorded steps gives the same digest", problems)
    problems = [*result.problems, *(f"replay: {problem}" for problem in problems)]
    return replace(
        result,
        ok=not problems,
        problems=problems,
        checks=[*result.checks, check],
        warnings=[*result.warnings, *warnings],
    )


def _replay(store: Store, folder: ModelFolder) -> tuple[list[str], list[str]]:
    """The differences from the recorded manifest, and warnings about steps that have changed since."""
    record = folder.record
    warnings = [
        f"{step['step']} was at revision {step['revision']} and is now at {installed.revision}."
        for step in record.steps
        if (installed := catalogue().steps.get(step["step"])) and installed.revision != step["revision"]
    ]
    version, flag = find_ancestor(store, record.parent)
    if flag is not None:
        reused = ", and its number reused" if flag == "number reused" else ""
        return [f"the parent {record.parent.ref} has been deleted{reused}"], warnings
    try:
        ref, kept = version or record.parent.ref, map(glob.escape, record.parent_kept_classes)
        with open_source(store, ref, record.parent_file, drop_unknown=True, keep_classes=kept) as parent:
            problems = _derive(parent, record, folder)
            if problems and folder.manifest.files is None and (misread := parent.checkpoint.reading.corrections):
                problems.insert(0, f"release 1 made this version, and misread {some(misread)} in {parent.label}")
    except (InputError, CheckError) as error:
        problems = [error.message]
    return (problems + warnings if problems else []), warnings


def _derive(parent: Source, record: Record, folder: ModelFolder) -> list[str]:
    checkpoint, given = parent.checkpoint, folder.given_sidecars()
    # Release 1 took a folder's sidecars by name alone, so its jobs never saw these.
    unseen = parent.found_by_contents.keys() - folder.manifest.sidecars.keys()
    checkpoint = replace(checkpoint, sidecars={k: v for k, v in checkpoint.sidecars.items() if k not in unseen})
    if record.operation == "import":
        before = Contents.of(checkpoint)
        after = Contents.of(checkpoint.with_sidecars(given))
        # An import copies bytes, so the same bytes replay it, even if a corrected reader gives them another digest.
        if after.file_hashes() == folder.manifest.sidecars and parent.file_sha256 == record.file_sha256:
            return []
    else:
        calls = [Call(step["step"], step["params"]) for step in record.steps]
        plan = make_plan(catalogue(), parent.label, checkpoint.layout.name, None, calls, {}) if calls else ()
        outcome = apply_plan(catalogue(), parent.label, checkpoint, plan, {**parent.lent_sidecars, **given})
        if failures := failures_in(outcome.findings):
            return [f"{check.name}: {check.detail}" for check in failures]
        packaged = package(parent, outcome, Repack(record.output_format, record.max_shard_bytes))
        before, after = outcome.before, Contents.of(packaged.container.arrange(packaged.outcome.result, packaged.like))
    scan(after.tensors.values(), "Replaying")
    problems = folder.manifest.differences(Manifest.of(after))
    if problems and not parent.is_part and record.parent.digest not in (None, Manifest.of(before).digest):
        why = "is read otherwise by this modelops" if is_intact_import(parent.origin) else "has changed since"
        problems.insert(0, f"the parent {parent.label} {why}")
    return problems
