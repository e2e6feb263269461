"""Copying a whole version to another registry, or to a folder."""

from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from modelops.base.errors import CheckError, InputError
from modelops.base.text import command, some
from modelops.checkpoint.checkpoint import UNKNOWN
from modelops.checkpoint.findings import Check, require_passed
from modelops.jobs.check.transit import copy_checked
from modelops.jobs.check.verification import (
    EXPECTED,
    DamageError,
    Verification,
    fingerprint_problems,
    require_listed,
    require_sound,
    verify_origin,
)
from modelops.jobs.promotion import move_alias
from modelops.jobs.register import finished, marked_as_damaged
from modelops.jobs.source.resolve import Origin, resolve
from modelops.jobs.write.replacing import require_empty_folder
from modelops.records.ancestry import Ancestry
from modelops.records.job_key import job_key
from modelops.records.lineage import Ancestor, Record
from modelops.records.route import Route
from modelops.registry.artifacts.version_files import VersionFiles
from modelops.registry.client import tags
from modelops.registry.client.provenance import provenance
from modelops.registry.client.store import Store
from modelops.registry.client.versions import Version, job_versions
from modelops.registry.publish.drafts import Job, draft_version
from modelops.registry.publish.evaluations import failed_gates
from modelops.registry.runs import Run
from modelops.storage.local import LocalLocation
from modelops.storage.names import EscapedNames, stored_path
from modelops.storage.publish import staged_for


@dataclass(frozen=True, kw_only=True)
class Copied:
    """The result of `copy`: the version or folder that now has the source's files, and their fingerprint."""

    status: Literal["created", "reused", "written"]
    """`created` for a version, `written` for a folder, or `reused` if either was there already."""
    source: str
    name: str
    version: int | None = None
    run_id: str | None = None
    output: Path | None = None
    alias: str | None = None
    fingerprint: str
    digest: str
    checks: Sequence[Check]
    """The checks that the version was made with, and then those of this copy."""
    warnings: Sequence[str]

    @property
    def ref(self) -> str | None:
        """The copy's ref, such as `jasper@v7`, or None for a folder."""
        return None if self.version is None else f"{self.name}@v{self.version}"


@dataclass(frozen=True)
class Original:
    """A version that is to be copied, from a registry or from a folder."""

    store: Store
    origin: Origin
    stored: VersionFiles
    is_expected: bool

    @classmethod
    def of(cls, store: Store, origin: Origin, expect: str | None) -> "Original":
        """Make the checks that need no tensor to be read."""
        name = origin.version.name if origin.version else "NAME"
        hint = f"register it with {command('import', origin.label, '--name', name)}, and copy the result."
        if not origin.has_records:
            raise InputError(f"modelops did not make {origin.label}, so it has no manifest to check a copy by.", hint)
        stored = require_listed(origin)
        if problems := fingerprint_problems(stored.fingerprint, expect):
            raise CheckError(f"{origin.label} is not the expected version: {problems[0]}.", "nothing was copied.")
        unsafe = [path for path in stored.sizes() if stored_path(path) != path]
        if unsafe and not isinstance(stored.files.root, EscapedNames):
            raise InputError(f"{origin.label} has files whose names MLflow cannot carry: {some(unsafe)}.", hint)
        return cls(store, origin, stored, expect is not None)

    @property
    def name(self) -> str:
        return self.origin.version.name if self.origin.version else self.stored.record.name

    @property
    def layout(self) -> str:
        """The version's tag outranks its record, since a team may have set or corrected the tag."""
        version = self.origin.version
        return (version and version.tags.get(tags.LAYOUT)) or self.stored.record.layout

    def to_folder(self, path: Path) -> Copied:
        def is_free() -> bool:
            require_empty_folder(path)
            return True

        if isinstance(root := self.origin.root, LocalLocation) and root.path.resolve() in path.resolve().parents:
            raise InputError(f"{path} is inside {self.origin.label}, which it would alter.", "choose another output.")
        if (recorded := self.stored.record.layout) not in (self.layout, UNKNOWN.name):
            problem = f"{self.origin.label} is tagged as {self.layout}, but a folder of it would say {recorded}."
            raise InputError(problem, "copy it with --to-uri, which keeps the tag.")
        if path.is_dir() and self._is_in(path):
            return replace(self._result("reused", self.name, require_sound(self.origin)), output=path)
        require_empty_folder(path)
        with staged_for(path) as staged:
            found = copy_checked(self.origin, self.stored, EscapedNames(LocalLocation(staged.path)))
            staged.replace_target(is_free)
        return replace(self._result("written", self.name, found), output=path)

    def to_registry(self, target: Store, name: str, alias: str | None, accept: Collection[str]) -> Copied:
        job, warnings = self._job(target, name), list[str]()
        if alias and self.origin.version:
            _require_no_failed_gate(self.store, self.origin.version)
        if version := self._earlier_copy(target, job, warnings):
            found, is_new = require_sound(self.origin), False
        else:
            with draft_version(target, job) as draft:
                found = copy_checked(self.origin, self.stored, draft.folder)
                shown = replace(
                    job.record, checks=self._checks(found), warnings=(*job.record.warnings, *found.warnings)
                )
                version = draft.commit_copy(shown, self.stored.sizes(), self.stored.fingerprint)
            is_new = version.run_id == draft.run.id
        warnings += finished(target, version, Run.find(target, version.run_id), job.work, [job.parent])
        result = self._result("created" if is_new else "reused", name, found)
        if alias and not is_new:
            _require_no_failed_gate(target, version)
        moved = move_alias(target, version, alias, accept=accept) if alias else None
        checks = {check.name: check for check in (*result.checks, *(moved.checks if moved else ()))}
        warnings = [*result.warnings, *warnings, *(moved.warnings if moved and self.stored.manifest.files else ())]
        return replace(
            result,
            version=version.number,
            run_id=version.run_id,
            alias=alias,
            checks=[*checks.values()],
            warnings=warnings,
        )

    def _is_in(self, path: Path) -> bool:
        with closing(Origin(LocalLocation(path)).as_stored()) as there:
            found = verify_origin(there, None) if there.stored else None
        return found is not None and found.ok and found.fingerprint == self.stored.fingerprint

    def _earlier_copy(self, target: Store, job: Job, warnings: list[str]) -> Version | None:
        """Find an intact version with these very files: an earlier copy or, on the way back, the original."""
        name = job.record.name
        found = [item for key in (self.stored.record.job, job.work) for item in job_versions(target, name, key, None)]
        for version in (item for item in found if item.tags.get(tags.MANIFEST) == self.stored.fingerprint):
            try:
                with closing(resolve(target, version)) as earlier:
                    require_sound(earlier)
                return version
            except DamageError as damage:
                warnings.append(marked_as_damaged(target, version, damage))
        return None

    def _job(self, target: Store, name: str) -> Job:
        version, record, fingerprint = self.origin.version, self.stored.record, self.stored.fingerprint
        is_same_registry = repr(self.store) == repr(target)
        source = Ancestor(self.origin.ref, version_id=version.id if version else None)
        route = self.stored.route.onward(source, None if is_same_registry else repr(self.store))
        # The fingerprint of a version of release 1 does not cover its lineage.
        key = job_key("copy", fingerprint, record.job, name)
        shown = replace(_as_shown(record, route, fingerprint), name=name, job=key, layout=self.layout)
        parent = version if is_same_registry else None
        return Job(shown, key, parent, self.origin.label, {}, "", tags={tags.COPY_OF: route.to_json()})

    def _checks(self, found: Verification) -> tuple[Check, ...]:
        return (*self.stored.record.checks, *found.checks, *[Check(EXPECTED, "passed")] * self.is_expected)

    def _result(self, status: Literal["created", "reused", "written"], name: str, found: Verification) -> Copied:
        warnings = list(found.warnings)
        if self.origin.version is None and (kept := self.stored.record.kept_classes):
            warnings.append(f"The folder's record allows Python code that torch.load will run: {some(kept, 20)}.")
        return Copied(
            status=status,
            source=self.origin.label,
            name=name,
            fingerprint=self.stored.fingerprint,
            digest=self.stored.manifest.digest,
            checks=self._checks(found),
            warnings=warnings,
        )


def _require_no_failed_gate(store: Store, version: Version) -> None:
    hint = "the alias was not moved. Evaluate it again, or copy it without --alias and `promote --force` the copy."
    require_passed(failed_gates(store, version), f"{version.ref} in {store!r} failed its latest evaluation", hint)


def _as_shown(record: Record, route: Route, fingerprint: str) -> Record:
    """The record that a copy's page and run show: the original's findings, with the copy as the last step."""
    (parent, *bases), lines = route.history(record.left_in(route.home))
    history = [
        item.ref + (f" by {item.made_by}" if item.made_by else "") + " (in another registry)" * bool(item.registry)
        for item in Ancestry.of([Ancestor("the copy"), parent, *bases], lines).nearest_first()
    ]
    maker, time = (record.provenance.get(key, "unknown") for key in ("user", "time"))
    notes = (
        f"A copy of {parent.label}, with the fingerprint {fingerprint}. The original was made by {maker} at {time}.",
        f"History, latest first: {some(history, 12)}.",
    )
    return replace(
        record,
        operation="copy",
        ancestors=(parent, *bases),
        lines=lines,
        parent_identity=f"digest:{record.digest}",
        parent_runs={},
        headline=f"Copy of {parent.ref.rpartition('/')[2]}: {record.headline or record.made_by}",
        notes=(*notes, *record.notes),
        provenance=provenance(),
    )
