"""The parent that a version is compared with when a job has no step to run."""

import glob
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from modelops.base.errors import CheckError, InputError, PermanentError
from modelops.engine.ledger import Contents
from modelops.jobs.check.behaviour import NoParent
from modelops.jobs.check.integrity import source_problems
from modelops.jobs.source.other_parents import Locate
from modelops.jobs.source.source import Source, open_source
from modelops.records.manifest import Manifest
from modelops.registry.client.store import Store
from modelops.registry.relatives import find_ancestor


@contextmanager
def recorded_parent(store: Store, source: Source, locate: Locate) -> Iterator[Source | NoParent]:
    """Open the base that `source` was made from, provided that it still is what it was then."""
    with ExitStack() as stack:
        yield _open(stack, store, source, locate)


def _open(stack: ExitStack, store: Store, source: Source, locate: Locate) -> Source | NoParent:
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
        opening = open_source(*locate(version.ref if version else recorded.ref), record.parent_file, True, kept)
        parent = stack.enter_context(opening)
        contents = Contents.of(parent.checkpoint)
        problems = source_problems(parent, contents)
        if problems or recorded.digest != (parent.origin.recorded_digest or Manifest.of(contents).digest):
            return NoParent(f"{subject} has changed since.")
    except (InputError, CheckError, PermanentError) as error:
        return NoParent(f"{subject} cannot be read: {error.message}")
    return parent
