"""Turning a parsed pickle into a checkpoint, or into an error that suggests only flags that would work."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from modelops.base.errors import InputError
from modelops.base.text import some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Note, warning
from modelops.checkpoint.reading import ClassPolicy
from modelops.formats.pickles.modules import contents_of
from modelops.formats.pickles.numpy_values import numpy_core
from modelops.formats.pickles.parse import Mentions
from modelops.formats.pickles.read import Interpreter, Storage, Vocabulary, tensors_in_a_cycle
from modelops.formats.pickles.settings import ModuleSorter, UnkeptSetting
from modelops.formats.pickles.unknown import NOTHING_RUN, OFFER_TO_DROP, UnknownClassError, keep_flags
from modelops.tensors.streams import ByteSource
from modelops.tensors.tensor import Tensor

_KEEP_ALL = ClassPolicy(drop_unknown=True, keep=("*",))


@dataclass(frozen=True)
class ParsedFile:
    source: ByteSource
    graph: Any
    mentions: Mentions
    vocabulary: Vocabulary
    load_storage: Callable[[Any], Storage] | None = None

    def checkpoint(self, policy: ClassPolicy) -> Checkpoint:
        try:
            return self._read(policy)
        except UnknownClassError as refusal:
            raise UnknownClassError(refusal.message, self._ways_out(policy)) from None

    def _read(self, policy: ClassPolicy) -> Checkpoint:
        reader = Interpreter(
            self.source, self.vocabulary, self.mentions, self.load_storage, policy.drop_unknown, policy.keep
        )
        tree, sorter = reader.resolve(self.graph), ModuleSorter(reader.unknowns)
        if reader.has_modules:
            if any(isinstance(item, Tensor) for item in contents_of(reader.cyclic)):
                raise tensors_in_a_cycle(self.source)
            tree = sorter.sort(tree)
        for setting in () if policy.is_import else sorter.unkept:
            for name in setting.classes:
                reader.unknowns.drop(name, setting.path)
        reader.require_readable(tree)

        checkpoint = reader.with_account(Checkpoint(tree))
        warnings = list(map(_stored_but_unread, sorter.unkept)) if policy.is_import else []
        if sorter.as_weights:
            text = f"The file holds a pickled Module ({some(sorter.as_weights)}). Only its state dict is read."
            warnings.append(warning(text))
        return replace(
            checkpoint.with_findings(*warnings),
            has_unknown=checkpoint.has_unknown or bool(sorter.unkept),
            is_program=bool(sorter.as_weights),
            reading=replace(checkpoint.reading, numpy_core=numpy_core(self.mentions)),
        )

    def _try(self, policy: ClassPolicy) -> Checkpoint | None:
        try:
            return self._read(policy)
        except InputError:
            return None

    def _ways_out(self, policy: ClassPolicy) -> str:
        """Build the error's hint.

        The file is read again with each flag, so that only a flag that helps is suggested.
        """
        advice = [NOTHING_RUN]
        kept = self._try(_KEEP_ALL)
        if kept and (needed := [name for name in kept.reading.kept_classes if not policy.keeps(name)]):
            # Read-only commands always drop unknown values and have no --keep-class, so name the commands that do.
            flags = keep_flags(needed) + (" to `import` or `transform`" if policy.drop_unknown else "")
            if kept.has_unknown and not policy.drop_unknown:
                advice.append(f"If you trust the file, add {flags} --drop-unknown to carry those, and lose the rest.")
            else:
                advice.append(f"If you trust the file, add {flags} to carry them through.")
        if not policy.drop_unknown and self._try(replace(policy, drop_unknown=True)):
            advice.append(OFFER_TO_DROP)
        if len(advice) == 1:
            advice.append("Load the file with its own code, and save its weights as a dict of tensors.")
        return " ".join(advice)


def _stored_but_unread(setting: UnkeptSetting) -> Note:
    keep = f"{keep_flags(setting.classes)} to carry it through, or " if setting.can_be_kept else ""
    return warning(
        f"The Module at '{setting.path}' is a setting, and is stored without being read. "
        f"A transform needs {keep}--drop-unknown to leave it out."
    )
