"""Deriving a version again from its parents, to see whether that gives what is stored."""

import glob
from contextlib import closing
from dataclasses import replace

from modelops.base.errors import CheckError, InputError
from modelops.checkpoint.acceptance import ACCEPTABLE
from modelops.checkpoint.findings import failures_in
from modelops.engine.calls import Call
from modelops.engine.catalogue import Catalogue
from modelops.engine.ledger import Contents
from modelops.engine.plan import make_plan
from modelops.formats.containers.family_files import named_for
from modelops.formats.containers.output_format import OutputFormat
from modelops.jobs.check.integrity import is_intact_import
from modelops.jobs.source.other_parents import Opener
from modelops.jobs.source.source import Source, open_source
from modelops.jobs.write.derivation import Derivation
from modelops.records.lineage import Record
from modelops.records.manifest import Manifest
from modelops.registry.artifacts.transformers_flavour import MODEL
from modelops.registry.artifacts.version_files import VersionFiles
from modelops.registry.client.store import Store
from modelops.registry.client.versions import Version
from modelops.registry.relatives import find_ancestor
from modelops.tensors.scanning import scan


def replay_problems(store: Store, folder: VersionFiles, known: Catalogue) -> tuple[list[str], list[str]]:
    """The differences from the recorded manifest, and warnings about steps that have changed since."""
    record = folder.record
    warnings = [
        f"{step['step']} was at revision {step['revision']} and is now at {installed.revision}."
        for step in record.steps
        if (installed := known.steps.get(step["step"])) and installed.revision != step["revision"]
    ]
    parents = [record.parent, *(line.parent for line in record.other_parents)]
    found = {parent.ref: find_ancestor(store, parent) for parent in parents}
    if gone := [
        f"the parent {ref} has been deleted" + ", and its number reused" * (flag == "number reused")
        for ref, (_, flag) in found.items()
        if flag is not None
    ]:
        return gone, warnings

    def locate(ref: str) -> tuple[Store, str | Version]:
        if ref not in found:
            raise InputError(f"a step names {ref}, which is not among the recorded parents.")
        return store, found[ref][0] or ref

    kept = [glob.escape(name) for name in record.parent_kept_classes]
    kept_in_others = [glob.escape(name) for line in record.other_parents for name in line.kept_classes]
    try:
        with (
            open_source(*locate(record.parent.ref), record.parent_file, drop_unknown=True, keep_classes=kept) as parent,
            closing(Opener(locate, True, kept_in_others, "look")) as opener,
        ):
            problems = _derive(parent, record, folder, known, opener)
    except (InputError, CheckError) as error:
        problems = [error.message]
    return (problems + warnings if problems else []), warnings


def _derive(parent: Source, record: Record, folder: VersionFiles, known: Catalogue, opener: Opener) -> list[str]:
    checkpoint, given = parent.checkpoint, folder.given_sidecars()
    unseen = _unseen(parent, folder)
    checkpoint = replace(checkpoint, sidecars={k: v for k, v in checkpoint.sidecars.items() if k not in unseen})
    if record.operation == "import":
        before = Contents.of(checkpoint)
        after = Contents.of(checkpoint.with_sidecars(given))
        hashes = folder.manifest.sidecars
        if folder.flavour.folder == "." and not parent.container.flavours:  # `--task` put an MLflow model around them
            hashes = {path.removeprefix(f"{MODEL}/"): hashes[path] for path in hashes if path.startswith(f"{MODEL}/")}
        # An import copies bytes, so the same bytes replay it, even if a corrected reader gives them another digest.
        if after.file_hashes() == hashes and parent.container.sha256() == record.file_sha256:
            return []
    else:
        calls = [Call(step["step"], step["params"]) for step in record.steps]
        plan = make_plan(known, parent.label, checkpoint.layout.name, None, calls, {}) if calls else ()
        derivation = Derivation(known, parent, plan, given, unseen=unseen, accept=ACCEPTABLE).with_parents(
            opener, record.into
        )
        derived = derivation.pack(derivation.apply(), OutputFormat(record.output_format, record.max_shard_bytes))
        if derived.package is None:
            return [f"{check.name}: {check.detail}" for check in failures_in(derived.outcome.findings)]
        before, after = derived.outcome.before, Contents.of(derived.package.held or derived.package.checkpoint)
    scan(after.tensors.values(), "Replaying")
    problems = folder.manifest.differences(Manifest.of(after))
    if problems and not parent.is_part and record.parent.digest not in (None, Manifest.of(before).digest):
        why = "is read otherwise by this modelops" if is_intact_import(parent.origin) else "has changed since"
        problems.insert(0, f"the parent {parent.label} {why}")
    for recorded in (line.parent for line in record.other_parents) if problems else ():
        if Manifest.of(Contents.of(opener.open(recorded.ref).checkpoint)).digest != recorded.digest:
            problems.insert(0, f"the parent {recorded.ref} has changed since")
    return problems


def _unseen(parent: Source, folder: VersionFiles) -> set[str]:
    """The parent's sidecars that the job never saw, because release 1 found a folder's sidecars by name alone."""
    if parent.container.is_folder or parent.origin.folder is not None:
        return set()
    names = parent.checkpoint.sidecars.keys()
    return names - named_for(parent.checkpoint.layout, names, "").keys() - folder.manifest.sidecars.keys()
