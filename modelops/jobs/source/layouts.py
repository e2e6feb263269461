"""Which of a team's own layouts a checkpoint has. Keys alone may not say, and then nothing is guessed."""

from dataclasses import replace

from modelops.base.errors import InputError
from modelops.base.text import some, suggest
from modelops.checkpoint.checkpoint import UNKNOWN, Checkpoint, Layout
from modelops.engine.catalogue import Catalogue
from modelops.engine.family import is_called
from modelops.registry.client import tags


def identified(
    known: Catalogue, checkpoint: Checkpoint, label: str, tagged: str | None, told: str | None
) -> Checkpoint:
    """The checkpoint with its layout, going by its keys, by the version's tag, and by `--layout`."""
    candidates = known.declared_for(checkpoint) if checkpoint.layout is UNKNOWN else [checkpoint.layout]
    by_tag = _by_tag(known, checkpoint, candidates, (tagged or "").strip().lower())
    if told is None:
        return replace(checkpoint, layout=by_tag or (candidates[0] if len(candidates) == 1 else UNKNOWN))
    if len(named := [layout for layout in candidates if is_called(layout.name, told)]) != 1:
        raise _not_its_layout(known, checkpoint, label, told)
    if by_tag is not None and by_tag.name != named[0].name:
        hint = f"leave --layout out or, if the tag {tags.LAYOUT} is wrong, correct that."
        raise InputError(f"{label} is tagged as {by_tag.name}, and not {named[0].name}.", hint)
    return replace(checkpoint, layout=named[0])


def require_told_apart(known: Catalogue, checkpoint: Checkpoint, label: str) -> None:
    if checkpoint.layout is UNKNOWN and (candidates := known.declared_for(checkpoint)):
        raise InputError(
            f"{label} could be {' or '.join(layout.name for layout in candidates)}: its keys fit each.",
            f"say which with --layout, or with the version's tag {tags.LAYOUT}.",
        )


def _by_tag(known: Catalogue, checkpoint: Checkpoint, candidates: list[Layout], tag: str) -> Layout | None:
    if len(named := [layout for layout in candidates if is_called(layout.name, tag)]) == 1:
        return named[0]
    names = [name for name in known.layouts if ":" in tag or name.partition(":")[0] in known.families]
    if tag in ("", UNKNOWN.name) or checkpoint.layout is not UNKNOWN or any(is_called(name, tag) for name in names):
        return None
    # The tag is of a family that is not loaded, or of a later layout than its file has. It holds while the keys do.
    return Layout(tag, lambda result: _main_keys(result) == _main_keys(checkpoint))


def _main_keys(checkpoint: Checkpoint) -> set[str]:
    return {key for network in checkpoint.anatomy.main.values() for key in network.state}


def _not_its_layout(known: Catalogue, checkpoint: Checkpoint, label: str, told: str) -> InputError:
    declared = [each for family in known.families.values() for each in family.generations if is_called(each.name, told)]
    if len(declared) == 1 and (misfits := declared[0].misfits(checkpoint)):
        return InputError(f"{label} is not {declared[0].name}: {some(misfits)}.", "leave --layout out, or correct it.")
    if any(is_called(name, told) for name in known.layouts) and checkpoint.layout is not UNKNOWN:
        return InputError(f"{label} is {checkpoint.layout.name}, and not {told}.", "leave --layout out.")
    hint = suggest(told, known.layouts) if known.families else "load its family with --plugin FILE.yaml."
    return InputError(f"--layout {told} does not name one layout that {label} could have.", hint)
