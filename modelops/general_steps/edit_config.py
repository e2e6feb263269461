"""The step that sets values in a network's config."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, JsonValue

from modelops.base.bounds import load_json
from modelops.base.errors import InputError, NothingToDoError
from modelops.base.forms import noting, raise_all
from modelops.base.text import some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.config import dump_json, parse_json
from modelops.checkpoint.findings import Headline, Note
from modelops.engine.step import Effects, Params, sidecar_patterns, step

_CONFIG = "config.json"
_EXPONENT = re.compile(r"[-+]?[0-9.]+[eE][-+]?[0-9]+")


def _assignments(given: Any) -> Any:
    """Read the command line's `NAME=VALUE`, whose value is JSON or else text."""
    if isinstance(given, Mapping):
        # YAML takes 1e-5 for text, since it has no dot.
        return {name: _value(item) if _EXPONENT.fullmatch(str(item)) else item for name, item in given.items()}
    pairs = [str(item).partition("=") for item in (given if isinstance(given, list | tuple) else [given])]
    if not all(name.strip() and equals for name, equals, _ in pairs):
        raise ValueError("write NAME=VALUE, such as num_hidden_layers=3")
    return {name.strip(): _value(text.strip()) for name, _, text in pairs}


def _value(text: Any) -> Any:
    try:
        return load_json({"True": "true", "False": "false", "None": "null"}.get(str(text), str(text)), "the value")
    except json.JSONDecodeError:
        return text


_Fields = Annotated[dict[str, JsonValue], BeforeValidator(_assignments)]


class EditConfig(Params):
    fields: _Fields = Field(
        min_length=1, description="NAME=VALUE, such as text_config.vocab_size=58 or unet/sample_size=64. Repeatable."
    )
    was: _Fields = Field({}, description="NAME=VALUE that must hold before the edit. With it the step can be reversed.")


def _effects(checkpoint: Checkpoint, params: EditConfig) -> Effects:
    return Effects(changes=sidecar_patterns(checkpoint.anatomy.configs.named(_CONFIG)))


@step("edit-config", revision=1, effects=_effects)
def _edit_config(checkpoint: Checkpoint, params: EditConfig) -> Checkpoint:
    """Set values in config.json.

    A dot reaches into a nested config. Where a folder has several networks, a field is set in each config that has it,
    unless its name starts with one network's, as in `unet/sample_size`.
    """
    entries = checkpoint.anatomy.configs.named(_CONFIG)
    if not entries:
        raise InputError(f"the checkpoint has no {_CONFIG}.", f"give it with --with {_CONFIG}.")
    old, new = ({path: parse_json(checkpoint.sidecars[path], path) for path in entries} for _ in range(2))
    problems, added = list[InputError](), []
    for name in {**params.fields, **params.was}:
        with noting(problems):
            for path, holder, key in _places(name, entries, new):
                if name in params.was and not _is_same(holder.get(key), params.was[name]):
                    found, stated = (json.dumps(value) for value in (holder.get(key), params.was[name]))
                    raise InputError(f"{name} is {found} in {path}, and not {stated}.", "correct `was`.")
                if name in params.fields:
                    added += [name] * (key not in holder)
                    holder[key] = params.fields[name]
    raise_all("the config cannot be edited", problems)
    edited = {path: dump_json(config) for path, config in new.items() if dump_json(config) != dump_json(old[path])}
    if not edited:
        raise NothingToDoError("the config has these values already.")
    notes = [Note(f"The config did not have {some(added)} before.")] if added else []
    return checkpoint.with_sidecars(edited).with_findings(Headline(f"Set {some(params.fields, 3)}"), *notes)


def _places(
    name: str, entries: Mapping[str, str | None], configs: Mapping[str, Any]
) -> list[tuple[str, dict[str, Any], str]]:
    """Where a field is to be set: each config's path, the object in it that holds the field, and the field's key."""
    network, _, field = name.rpartition("/")
    *outer, key = field.split(".")
    found = []
    for path, holder in configs.items():
        for part in outer:
            holder = holder.get(part) if isinstance(holder, dict) else None
        if isinstance(holder, dict) and network in ("", entries[path]):
            found.append((path, holder, key))
    if len(found) > 1:
        found = [place for place in found if key in place[1]]
    if not found:
        names = some(f"{entry}/" for entry in entries.values() if entry)
        hint = f"start its name with its network's: {names}." if names else "check the part before its last dot."
        raise InputError(f"no config has a place for {name}.", hint)
    return found


def _is_same(first: Any, second: Any) -> bool:
    return bool(first == second) and isinstance(first, bool) == isinstance(second, bool)


def _reverse(params: EditConfig) -> EditConfig:
    if unknown := [name for name in params.fields if name not in params.was]:
        raise InputError(
            f"edit-config has no reverse, as the old {some(unknown)} is not known.", "give it under `was`."
        )
    return EditConfig(fields={name: params.was[name] for name in params.fields}, was={**params.was, **params.fields})


edit_config = replace(_edit_config, reverse=_reverse)
