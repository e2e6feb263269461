"""Test support for authors of steps: `check_step` checks that a step keeps its contract."""

import io
import os
import re
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from modelops.base.errors import CheckError, listed
from modelops.checkpoint.checkpoint import Checkpoint, Layout
from modelops.checkpoint.findings import Finding, failures_in, metrics_in, notes_in, observers_of, start_watchers
from modelops.engine.catalogue import Catalogue
from modelops.engine.ledger import Contents
from modelops.engine.plan import Planned, parse_params
from modelops.engine.runner import apply_plan, measure
from modelops.engine.step import Params, Step
from modelops.formats.detection import read_file
from modelops.formats.torch.write import write_torch
from modelops.jobs.plugins.installed import catalogue
from modelops.jobs.source.other_parents import Opener, bind_parents
from modelops.jobs.source.source import open_source
from modelops.records.manifest import Manifest
from modelops.registry.client.store import Store
from modelops.tensors.scanning import distinct
from modelops.tensors.streams import MemorySource

__all__ = ["check_step"]

_WRITES = os.O_WRONLY | os.O_RDWR
_SIDE_EFFECTS = re.compile(r"os\.(remove|rename|mkdir|rmdir|chdir|putenv|system)|subprocess\.Popen")
_watch = threading.local()


def check_step(
    step: Step | str,
    checkpoint: Any,
    /,
    *,
    sidecars: Mapping[str, bytes] | None = None,
    layouts: Iterable[Layout] = (),
    **params: Any,
) -> Checkpoint:
    """Run a step twice, and check that it is pure, repeatable and does only what its effects declare.

    Args:
        step: A step, or the name of an installed one.
        checkpoint: The path of a file or folder, a `Checkpoint`, or anything that `torch.save` takes. Keep it small.
        sidecars: Contents by file name, added to those that a folder brings.
        layouts: Layouts that the step needs and that are not installed.
        params: The step's parameters. Give a `Parent` as the path of a file or folder.

    Returns:
        The result, read back from the bytes that a job would write, with the job's findings.

    Raises:
        AssertionError: The step breaks its contract or fails a check. The message lists every problem.
        InputError: The step refuses the checkpoint or its parameters. It is passed on so that tests can expect it.
    """
    known = replace(catalogue(), layouts={**catalogue().layouts, **{layout.name: layout for layout in layouts}})
    chosen = known.step(step) if isinstance(step, str) else step
    # The first run may import modules, so only the second is forbidden to read files.
    runs = []
    for may_read in (True, False):
        with ExitStack() as files:
            source = known.classify(_load(checkpoint, files))
            source = replace(source, sidecars={**source.sidecars, **(sidecars or {})})
            opener = files.enter_context(closing(Opener(lambda ref: (Store.at(None), ref))))
            [planned], others = bind_parents([Planned(chosen, parse_params(chosen, params))], opener)
            for other in others:
                other.checkpoint  # noqa: B018  # opened here, where reading files is allowed
            runs.append(_run(known, chosen, source, chosen.settled(source, planned.params), may_read))
    first, second = runs
    problems = [*first.problems, *second.problems]
    if not problems:
        problems += [f"it is not repeatable: {text}" for text in first.differences(second)]
    if problems:
        raise AssertionError(listed(f"{chosen.name} breaks its contract", dict.fromkeys(problems)))
    stored = known.classify(read_file(MemorySource("the result", first.written))[0])
    return replace(stored, sidecars=first.sidecars, findings=tuple(first.findings))


@dataclass(frozen=True)
class _Run:
    problems: list[str]
    findings: list[Finding]
    sidecars: Mapping[str, bytes]
    manifest: Manifest | None
    written: bytes

    def differences(self, other: "_Run") -> Iterator[str]:
        assert self.manifest is not None and other.manifest is not None
        yield from self.manifest.differences(other.manifest)
        if list(self.manifest.tensors) != list(other.manifest.tensors):
            yield "the order of its tensors differs"
        if _said(self.findings) != _said(other.findings):
            yield "its metrics, notes or warnings differ"


def _said(findings: list[Finding]) -> str:
    return repr((metrics_in(findings), notes_in(findings, warnings=True), notes_in(findings, warnings=False)))


def _load(checkpoint: Any, files: ExitStack) -> Checkpoint:
    if isinstance(checkpoint, Checkpoint):
        return replace(checkpoint, findings=())
    if isinstance(checkpoint, str | os.PathLike):
        return files.enter_context(open_source(Store.at(None), checkpoint)).checkpoint
    import torch

    torch.save(checkpoint, saved := io.BytesIO())
    return read_file(MemorySource("the checkpoint", saved.getvalue()))[0]


def _run(known: Catalogue, step: Step, source: Checkpoint, params: Params, may_read: bool) -> _Run:
    problems: list[str] = []

    def watched(checkpoint: Checkpoint, *rest: Any) -> Checkpoint:
        before = _snapshot(checkpoint)
        with _noting_side_effects(problems, may_read):
            result = step.function(checkpoint, *rest)
        if _snapshot(checkpoint) != before:
            problems.append("it is not pure: it changed the checkpoint that it was given")
        return result

    planned = Planned(replace(step, function=watched), params)
    outcome = apply_plan(known, "the checkpoint", source, [planned])
    findings, manifest, output = list(outcome.findings), None, io.BytesIO()
    try:
        if not failures_in(findings):
            # A lazy tensor is computed again on every read, so this read and the write below must agree.
            with _noting_side_effects(problems, may_read):
                for tensor in distinct(outcome.after.tensors.values()):
                    tensor.data.facts()
            watchers = start_watchers(findings, outcome.after.tensors)
            write_torch(outcome.result.tree, output, observers_of(watchers))
            findings += [*(watcher.verdict() for watcher in watchers), *measure(outcome)]
            manifest = Manifest.of(outcome.after)
    except CheckError as error:
        problems.append(f"{error.message} {error.hint or ''}".strip())
    problems += [f"it fails the check '{check.name}': {check.detail}" for check in failures_in(findings)]
    return _Run(problems, findings, outcome.result.sidecars, manifest, output.getvalue())


def _snapshot(checkpoint: Checkpoint) -> object:
    contents = Contents.of(checkpoint)
    return list(contents.tensors.items()), contents.values, contents.sidecars


@contextmanager
def _noting_side_effects(problems: list[str], may_read: bool) -> Iterator[None]:
    def note(event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and "__pycache__" not in str(args[0]):
            # Python writes its byte code to a descriptor, whose path was announced just before.
            if not isinstance(args[0], int) and (args[2] & _WRITES or not may_read):
                problems.append(f"it is not pure: it opened {args[0]}")
        elif event == "socket.connect" or (_SIDE_EFFECTS.fullmatch(event) and not may_read):
            problems.append(f"it is not pure: it called {event}")

    _install_audit_hook()
    _watch.note = note
    try:
        yield
    finally:
        _watch.note = None


@cache
def _install_audit_hook() -> None:
    """Install one audit hook for good, since Python cannot remove one. It does nothing outside a watched call."""

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if (note := getattr(_watch, "note", None)) is not None:
            note(event, args)

    sys.addaudithook(hook)
