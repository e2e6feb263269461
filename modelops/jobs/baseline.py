"""Pinning and opening the model that `--baseline` names. It is only measured, and is no parent."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

from modelops.base.errors import InputError
from modelops.base.refs import VersionRef, parse_ref
from modelops.base.text import command
from modelops.engine.ledger import Contents
from modelops.jobs.check.behaviour import Baseline
from modelops.jobs.check.integrity import require_intact, source_problems
from modelops.jobs.request import Request
from modelops.jobs.source.other_parents import Locate
from modelops.jobs.source.resolve import Origin, resolve
from modelops.jobs.source.source import Source
from modelops.registry.client.store import NotFoundError


@contextmanager
def with_baseline(request: Request, source: Source, locate: Locate) -> Iterator[Request]:
    """The request with its baseline pinned, which can be read until the block ends."""
    if request.baseline is None:
        yield request
        return
    ref = parse_ref(request.baseline)
    alias = ref.selector if isinstance(ref, VersionRef) and isinstance(ref.selector, str) else None
    try:
        origin = resolve(*locate(request.baseline))
    except NotFoundError as error:
        if not isinstance(ref, VersionRef) or alias in (None, "latest"):
            raise
        first = command("promote", f"{ref.name}@latest", "--alias", alias)
        hint = f"set the alias's first holder with {first}, or run once without --baseline and its gates."
        raise InputError(f"the baseline {ref} does not exist yet: {error.message}", hint) from None
    with closing(origin):
        baseline = _checkpoint_of(origin, source)
        if request.validation.evaluate is not None and not request.dry_run:  # a function's copy is checked anyway
            require_intact(origin, source_problems(baseline, Contents.of(baseline.checkpoint)))
        yield replace(request, validation=replace(request.validation, baseline=Baseline(baseline, alias)))


def _checkpoint_of(origin: Origin, source: Source) -> Source:
    """The baseline's checkpoint: the one that `--file` names, if it has such a file."""
    with suppress(InputError):
        return Source.pick(origin, source.file, True, source.keep_classes, "parent")
    return Source.pick(origin, None, True, source.keep_classes, "parent")
