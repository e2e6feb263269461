"""The ending that imports and transforms share: a version, reused or new, its gates, and then its alias."""

import logging
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from modelops.base.errors import CheckError, InputError
from modelops.base.text import size_text, some
from modelops.checkpoint.acceptance import accepting
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Note, metrics_in, require_passed
from modelops.engine.gates import BASELINE
from modelops.formats.containers.container import Arrangement
from modelops.formats.containers.mlmodel import MLMODEL
from modelops.formats.pickles.write import Pickler
from modelops.jobs.check.behaviour import Validation, bundle_of
from modelops.jobs.check.succession import ABOUT_THE_ALIAS, Interface, succession_checks
from modelops.jobs.check.verification import DamageError, require_listed, require_sound
from modelops.jobs.promotion import How, move_alias
from modelops.jobs.results import Result, Status
from modelops.jobs.revalidation import revalidate
from modelops.jobs.source.resolve import resolve
from modelops.jobs.source.source import Source, kept_classes
from modelops.jobs.spec import CallSpec
from modelops.records.job_key import job_key
from modelops.records.lineage import Line, Record
from modelops.records.written import Written
from modelops.registry.artifacts.own_places import widened_to
from modelops.registry.artifacts.pyfunc import PYFUNC
from modelops.registry.artifacts.version_files import DATA, is_ours
from modelops.registry.client import tags
from modelops.registry.client.provenance import provenance
from modelops.registry.client.store import Store
from modelops.registry.client.versions import Version, job_versions, tag_version
from modelops.registry.publish.attempts import chore, tidy_up
from modelops.registry.publish.drafts import Job, draft_version, finish_run
from modelops.registry.runs import Run
from modelops.storage.location import Location

log = logging.getLogger(__name__)


Delivery: TypeAlias = tuple[Location, Callable[[Written], Result]]
"""A folder to write a result into, and the function that commits the result once it has been checked."""


@dataclass(frozen=True)
class Registration:
    """A request for a version of the model `name`.

    Call `reuse` first. If that finds nothing, describe the `job`, and write into its `draft`.
    """

    store: Store
    source: Source
    spec: CallSpec
    name: str
    work: str
    """The job key, by which an earlier result is found."""
    other_parents: Sequence[Source] = ()
    validation: Validation = field(default_factory=Validation)
    _passed_over: list[str] = field(default_factory=list)
    """Warnings about the earlier results that `reuse` had to pass over."""

    @property
    def _parents(self) -> list[Version | None]:
        return [parent.origin.version for parent in (self.source, *self.other_parents)]

    def reuse(self) -> Result | None:
        """Find an intact version that this job made earlier, and apply this request's gates and alias to it."""
        found = () if self.spec.force else job_versions(self.store, self.name, self.work, self.source.origin.version)
        for version in found:
            log.info("found %s, which this job made earlier", version.ref)
            try:
                return self._reuse(version)
            except DamageError as damage:
                self._passed_over.append(marked_as_damaged(self.store, version, damage))
        return None

    def job(
        self,
        operation: Literal["import", "transform"],
        result: Checkpoint,
        arrangement: Arrangement,
        steps: Sequence[Mapping[str, Any]] = (),
        into: Source | None = None,
    ) -> Job:
        """The job that stores `result` in this `arrangement` of files."""
        source, spec, is_at_top = self.source, self.spec, bool(arrangement.flavours)
        paths = [*result.sidecars, *result.carried, *(source.container.stale if operation == "import" else ())]
        taken = [path for path in paths if is_at_top and is_ours(path)]
        if taken := taken + [MLMODEL] * (arrangement.is_folder and MLMODEL in spec.sidecars):
            raise InputError(
                f"a version needs these names for its own files: {some(taken)}.", "rename them, or leave them out."
            )
        if (entry := arrangement.own_entry) in result.sidecars:
            raise InputError(f"a sidecar has the checkpoint's own name, {entry}.", "rename it, or leave it out.")
        kept = source.checkpoint.reading.kept_classes
        record = Record(
            operation=operation,
            name=self.name,
            job=job_key(self.work, uuid.uuid4().hex) if spec.force else self.work,
            ancestors=source.ancestors(),
            parent_file=source.file,
            parent_identity=source.identity,
            steps=tuple(steps),
            given_sidecars=tuple(spec.sidecars),
            recipe=spec.whole_recipe.text,
            layout=result.layout.name,
            file_sha256=source.container.sha256() if operation == "import" else None,
            provenance=provenance(),
            kept_classes=kept
            if operation == "import"
            else _still_named(kept_classes([source, *self.other_parents]), result),
            parent_kept_classes=kept,
            output_format=spec.written_as.format,
            max_shard_bytes=spec.written_as.max_shard_bytes,
            is_folder=arrangement.is_folder,
            parent_runs={item.id: item.run_id for item in self._parents if item and item.run_id},
            headline=self._headline(operation),
            lines=_lines(source, self.other_parents),
            into=into.origin.ref if into else None,
            plugins=tuple(plugin.code for plugin in spec.plugins.behind(step["step"] for step in steps)),
        )
        return Job(
            record,
            self.work,
            source.origin.version,
            source.label,
            spec.sidecars,
            "" if is_at_top else f"{DATA}/",
            [other.origin.version for other in self.other_parents],
            tags={**spec.tags, **spec.hook_tags},
        )

    def _headline(self, operation: str) -> str:
        """A headline for the version's description, which is used when no step supplies one."""
        wanted, source = self.spec.written_as, self.source
        if operation == "import":
            return f"Imported {source.origin.label.rstrip('/').rpartition('/')[2]}"
        if wanted.max_shard_bytes is not None:
            return f"Resharded to {size_text(wanted.max_shard_bytes)}"
        if wanted.format is None and self.spec.sidecars:
            return f"Added {some(self.spec.sidecars)}"
        return f"Repacked as {wanted.format}" if wanted.format else "Rewritten as one torch file"

    @contextmanager
    def draft(self, job: Job, result: Checkpoint, arrangement: Arrangement) -> Iterator[Delivery]:
        """A run and a logged model to write the version into, which are cleaned up if the block fails."""

        def commit(written: Written) -> Result:
            written = self._with_alias_checks(_with_loading_note(written, result, arrangement), result, arrangement)
            version = draft.commit(
                replace(written, findings=accepting(written.findings, self.spec.whole_recipe.accept))
            )
            stack.close()  # the version stands, whatever becomes of its alias
            return self._finish(version, draft.run, draft.record, written)

        with ExitStack() as stack:
            draft = stack.enter_context(draft_version(self.store, job))
            yield draft.folder, commit

    def _with_alias_checks(self, written: Written, result: Checkpoint, arrangement: Arrangement) -> Written:
        if self.spec.alias is None or written.manifest is None:
            return written
        flavours = (PYFUNC,) if written.bundle else arrangement.flavours
        interface = Interface(flavours, written.format, written.is_program, layout=result.layout.name)
        non_finite = metrics_in(written.findings).get("non_finite")
        checks = succession_checks(self.store, self.name, self.spec.alias, interface, result, non_finite)
        return replace(written, findings=[*written.findings, *checks])

    def _finish(self, version: Version, own_run: Run, record: Record, written: Written) -> Result:
        log.info("registered %s", version.ref)
        is_own = version.run_id == own_run.id
        run = own_run if is_own else Run.find(self.store, version.run_id)
        result = replace(
            self._result("created" if is_own else "reused", version, run, record),
            ledger=written.ledger.overview if written.ledger else (),
            asked_for=written.evaluated,
        )
        store = self.store if is_own else widened_to(self.store, version)
        try:
            return with_tags_and_alias(store, version, result, self.spec, self.validation, is_just_written=is_own)
        except DamageError as damage:  # another writer won the race, and its version is damaged
            marked_as_damaged(self.store, version, damage)
            raise CheckError(
                damage.message, "the alias was not moved. Run it again to make the version anew."
            ) from None

    def _reuse(self, version: Version) -> Result:
        store, validation = widened_to(self.store, version), self.validation
        run = Run.find(store, version.run_id)
        with closing(resolve(store, version)) as origin:
            folder = require_listed(origin)
            own = [check for check in folder.record.checks if check.id not in ABOUT_THE_ALIAS]
            heading = f"{version.ref} is this job's result, but was made with --accept"
            require_passed(accepting(own, self.spec.whole_recipe.accept), heading, "no alias was moved.")
            if validation.runs_the_network:
                require_sound(origin)
            result = self._result("reused", version, run, folder.record)
            child = Source.pick(origin, None, drop_unknown=True)
            result = revalidate(store, result, run, child, self.source, validation)
        return with_tags_and_alias(store, version, result, self.spec, validation)

    def _result(self, status: Status, version: Version, run: Run | None, record: Record) -> Result:
        chores = finished(self.store, version, run, self.work, self._parents)
        return Result(
            status=status,
            name=version.name,
            version=version.number,
            run_id=version.run_id,
            layout=record.layout,
            digest=record.digest,
            metrics=record.metrics,
            warnings=[*self._passed_over, *record.warnings, *chores],
            notes=record.notes,
            checks=record.checks,
            source=self.source.label,
            source_layout=record.parent.layout or record.layout,
            steps=record.steps,
        )


def marked_as_damaged(store: Store, version: Version, damage: DamageError) -> str:
    """Tag a version so that no job reuses it, and return a warning that says so."""
    tag_version(store, version, tags.DAMAGED, reason := some(text.rstrip(".") for text in damage.problems)[:2000])
    return f"{version.ref} is damaged, so it was tagged {tags.DAMAGED} and not reused: {reason}."


def finished(store: Store, version: Version, run: Run | None, work: str, parents: list[Version | None]) -> list[str]:
    """Do what follows a commit, which the version's own process may not have lived to do. Returns warnings."""
    warnings: list[str] = []
    if version.is_ours and run is not None and run.status != "FINISHED":
        with chore(version.ref, "finish its run", warnings):
            finish_run(version, run)
    return warnings + (tidy_up(store, version, work, version.tags[tags.JOB], parents) if version.is_ours else [])


def _with_loading_note(written: Written, result: Checkpoint, arrangement: Arrangement) -> Written:
    """Add a note on how the version is loaded, and the code that serves it if modelops has any."""
    if written.manifest is None:
        return written
    if arrangement.flavours:
        bundle, note = None, Note(f"This version keeps the MLflow flavour {some(arrangement.flavours)}.")
    elif arrangement.kind:
        bundle, note = None, Note(f"This version is a {arrangement.kind} folder, which `modelops pull` gives back.")
    else:
        bundle, note = bundle_of(result, arrangement.opens_with_torch_load)
    return replace(written, findings=[*written.findings, note], bundle=bundle)


def _lines(base: Source, others: Sequence[Source]) -> tuple[Line, ...]:
    own = (Line(other.ancestors(), other.identity, other.checkpoint.reading.kept_classes) for other in others)
    return (*own, *dict.fromkeys(line for parent in (base, *others) for line in parent.lines()))


def _still_named(classes: Sequence[str], result: Checkpoint) -> tuple[str, ...]:
    """The names in `classes` that the result's pickle still refers to after the steps."""
    named = Pickler(result.tree).names if classes else set()
    return tuple(name for name in classes if name in named)


def with_tags_and_alias(
    store: Store,
    version: Version,
    result: Result,
    spec: CallSpec,
    validation: Validation,
    *,
    file: str | None = None,
    is_just_written: bool = False,
) -> Result:
    """Give a result that has passed its checks the request's tags, and then its alias."""
    for key, value in spec.tags.items():
        if version.tags.get(key) != value:
            tag_version(store, version, key, value)
    if (alias := spec.alias) is None:
        return result
    held_by = baseline.holder_of(version.name, alias) if (baseline := validation.baseline) else None
    if result.skipped_gates and held_by != version.number:
        return _left(result, f"'{alias}' did not move, since a gate was not run: {result.skipped_gates[0].detail}")
    log.info("moving the alias %s to %s", alias, version.ref)
    has_beaten_holder = held_by is not None and validation.has_gate_on(BASELINE)
    # A hook only offers the alias, since its jobs may end in any order.
    how: How = "offer" if spec.hook_tags and not has_beaten_holder else "move"
    moved = move_alias(
        store,
        version,
        alias,
        how,
        file=file,
        accept=spec.whole_recipe.accept,
        held_by=held_by,
        is_just_written=is_just_written,
    )
    checks = {check.name: check for check in (*result.checks, *moved.checks)}
    result = replace(result, checks=[*checks.values()], warnings=[*result.warnings, *moved.warnings])
    if moved.version == version.number:
        return replace(result, alias=alias)
    stays = f"'{alias}' stays on {version.name}@v{moved.version}"
    if held_by in (None, moved.version):
        return replace(result, alias_left=f"{stays}, whose source is newer.")
    return _left(
        result,
        f"{stays}: it has moved there from the baseline, {version.name}@v{held_by}, since the job started. "
        f"Evaluate {version.ref} again to compare it with the new holder.",
    )


def _left(result: Result, reason: str) -> Result:
    return replace(result, alias_left=reason, warnings=[*result.warnings, f"The alias {reason}"])
