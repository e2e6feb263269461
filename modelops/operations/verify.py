"""`modelops verify`: whether a version's stored bytes are still what was recorded, and can be derived again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from modelops.core.errors import CheckError, InputError
from modelops.core.findings import Check, failures_in
from modelops.core.ledger import Contents
from modelops.core.manifest import Manifest
from modelops.core.plan import Call, make_plan
from modelops.core.record import Record
from modelops.core.refs import VersionRef, parse_ref
from modelops.core.runner import apply_plan
from modelops.core.tensor_stream import scan
from modelops.pipeline.integrity import check_source, content_problems, imported_sha256
from modelops.pipeline.plugins import catalogue
from modelops.pipeline.resolve import RefLike
from modelops.pipeline.source import Source, open_source
from modelops.registry.lineage import find_ancestor
from modelops.registry.model_folder import ModelFolder
from modelops.registry.store import Store
from modelops.registry.versions import Version, get_version


@dataclass(frozen=True, kw_only=True)
class Verification:
    ref: str
    ok: bool
    problems: Sequence[str]
    digest: str | None = None
    """As recorded."""
    checks: Sequence[Check] = ()
    warnings: Sequence[str] = ()


def verify(
    ref: RefLike, *, replay: bool = False, file: str | None = None, tracking_uri: str | None = None
) -> Verification:
    """Read the stored bytes against the recorded digest. With `replay`, also derive them again from the parent.

    Damage is reported in the result, not raised.
    """
    store, parsed = Store.at(tracking_uri), parse_ref(ref)
    return verify_in(store, get_version(store, parsed) if isinstance(parsed, VersionRef) else ref, replay, file)


def verify_in(store: Store, ref: RefLike | Version, replay: bool = False, file: str | None = None) -> Verification:
    label = ref.ref if isinstance(ref, Version) else str(parse_ref(ref))
    try:
        with open_source(store, ref, file, drop_unknown=True) as source:
            result = _reread(source)
            if not replay:
                return result
            if source.origin.stored is None:
                raise InputError(
                    f"modelops did not make {label}, so there are no steps to replay.", "leave --replay out."
                )
            problems, warnings = _replay(store, source.origin.stored)
    except (InputError, CheckError) as error:
        # The files of a version of ours were readable once, so whatever is wrong with them now is damage.
        if isinstance(error, InputError) and not (isinstance(ref, Version) and ref.has_our_tags):
            raise
        return Verification(ref=label, ok=False, problems=[error.message])
    check = Check.of("replaying the recorded steps gives the same digest", problems)
    problems = [*result.problems, *(f"replay: {problem}" for problem in problems)]
    return replace(result, ok=not problems, problems=problems, checks=[*result.checks, check], warnings=warnings)


def _reread(source: Source) -> Verification:
    contents = Contents.of(source.checkpoint)
    problems = content_problems(source.origin, contents)
    if not problems and (recorded := imported_sha256(source.origin)) and recorded != source.file_sha256:
        problems = ["the file is not, byte for byte, the one that was imported"]
    name = "the stored bytes match the recorded digest"
    if source.origin.recorded_digest:
        checks, warnings = [Check.of(name, problems)], []
    else:
        checks = [Check(name, "not run", "there is none"), check_source(source, contents)]
        warnings = [f"{source.label} has no recorded digest, so only its structure and any CRCs were checked."]
    digest = source.origin.recorded_digest
    return Verification(
        ref=source.label, ok=not problems, problems=problems, digest=digest, checks=checks, warnings=warnings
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
        with open_source(store, version or record.parent.ref, record.parent_file, drop_unknown=True) as parent:
            problems = _derive(parent, record, folder)
    except (InputError, CheckError) as error:
        problems = [error.message]
    return (problems + warnings if problems else []), warnings


def _derive(parent: Source, record: Record, folder: ModelFolder) -> list[str]:
    checkpoint, given = parent.checkpoint, folder.given_sidecars()
    if record.operation == "import":
        before = Contents.of(checkpoint)
        after = Contents.of(replace(checkpoint, sidecars={**checkpoint.sidecars, **given}))
    else:
        calls = [Call(step["step"], step["params"]) for step in record.steps]
        plan = make_plan(catalogue(), parent.label, checkpoint.layout.name, None, calls, {}) if calls else ()
        outcome = apply_plan(catalogue(), parent.label, checkpoint, plan, given)
        if failures := failures_in(outcome.findings):
            return [f"{check.name}: {check.detail}" for check in failures]
        before, after = outcome.before, outcome.after
    scan(after.tensors.values(), "Replaying")
    problems = folder.manifest.differences(Manifest.of(after))
    if problems and record.parent.digest not in (None, Manifest.of(before).digest):
        problems.insert(0, f"the parent {parent.label} has changed since")
    return problems
