"""The models that a result is only compared with: the baseline, and the parent of a version that no step changes."""

import glob
from contextlib import closing

from modelops.base.errors import CheckError, InputError, PermanentError
from modelops.base.refs import VersionRef, parse_ref
from modelops.base.text import command
from modelops.engine.ledger import Contents
from modelops.jobs.check.behaviour import Baseline, NoParent
from modelops.jobs.check.integrity import require_intact, source_problems
from modelops.jobs.source.other_parents import Opener
from modelops.jobs.source.resolve import resolve
from modelops.jobs.source.source import Source, open_source
from modelops.jobs.spec import CallSpec
from modelops.records.manifest import Manifest
from modelops.registry.client.failures import NotFoundError
from modelops.registry.client.store import Store
from modelops.registry.relatives import find_ancestor


def open_baseline(spec: CallSpec, source: Source, opener: Opener) -> Baseline | None:
    if spec.baseline is None:
        return None
    ref = parse_ref(spec.baseline)
    alias = ref.selector if isinstance(ref, VersionRef) and isinstance(ref.selector, str) else None
    try:
        origin = opener.stack.enter_context(closing(resolve(*opener.locate(spec.baseline))))
    except NotFoundError as error:
        if not isinstance(ref, VersionRef) or alias in (None, "latest"):
            raise
        first = command("promote", f"{ref.name}@latest", "--alias", alias)
        hint = f"set the alias's first holder with {first}, or run once without --baseline and its gates."
        raise InputError(f"the baseline {ref} does not exist yet: {error.message}", hint) from None
    try:
        baseline = Source.pick(origin, source.file, True, source.keep_classes, "parent")
    except InputError:  # it need not have the file that `--file` names
        baseline = Source.pick(origin, None, True, source.keep_classes, "parent")
    if spec.validation.evaluate is not None and not spec.dry_run:  # a function's copy is checked anyway
        require_intact(origin, source_problems(baseline, Contents.of(baseline.checkpoint)))
    return Baseline(baseline, alias)


def recorded_parent(store: Store, source: Source, opener: Opener) -> Source | NoParent:
    """Open the base that `source` was made from, provided that it still is what it was then."""
    stored = source.origin.stored
    if stored is None or source.is_part:
        return NoParent(f"{source.label} has no recorded parent.")
    record, recorded = stored.record, stored.record.parent
    if record.operation == "import":  # what was imported is the version itself
        return NoParent(f"{source.label} was imported, so it has no parent to compare with.")
    subject = f"{recorded.ref}, the parent of {source.label},"
    try:
        version, flag = find_ancestor(store, recorded)
        if flag is not None:
            return NoParent(f"{subject} has been deleted.")
        kept = [glob.escape(name) for name in record.parent_kept_classes]
        opening = open_source(*opener.locate(version.ref if version else recorded.ref), record.parent_file, True, kept)
        parent = opener.stack.enter_context(opening)
        contents = Contents.of(parent.checkpoint)
        problems = source_problems(parent, contents)
        if problems or recorded.digest != (parent.origin.recorded_digest or Manifest.of(contents).digest):
            return NoParent(f"{subject} has changed since.")
    except (InputError, CheckError, PermanentError) as error:
        return NoParent(f"{subject} cannot be read: {error.message}")
    return parent
