"""Reading the rules file. Every problem is reported at once, with its line."""

import os
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationInfo

from modelops.base.errors import InputError
from modelops.base.forms import Form, Several, read_by
from modelops.base.limits import MAX_SIDECAR_BYTES
from modelops.base.yaml_text import YamlMap, load_yaml
from modelops.jobs.plugins.recipes import FORMAT, FileFormat
from modelops.storage.local import LocalLocation
from registry_hooks.rules import Rule, Rules, RulesFolder

_EXAMPLE = 'write it as `rules: [{name: migrate, model: "jasper*", layout: "jasper:v1", to: v2}]`.'


def _source(place: Any, info: ValidationInfo) -> str:
    assert isinstance(info.context, RulesFolder)
    if not isinstance(place, str) or not place.strip() or re.search(r"[*\x00]", place):
        hint = "each is a folder or the start of a URI, such as s3://checkpoints/speech, without wildcards."
        raise InputError(f"{place!r} is not a place.", hint)
    return str(place if re.match(r"[A-Za-z][\w+.\-]+:", place) else info.context.path(place))


class _RulesFile(Form):
    format: FileFormat = FORMAT
    rules: list[Rule] = Field(min_length=1)
    allow_sources: Several[Annotated[str, read_by(_source)]] = ()


def read_rules(path: str | os.PathLike[str]) -> Rules:
    location = LocalLocation(Path(path))
    if not os.path.lexists(location.path):
        raise InputError(f"the rules file {location} does not exist.", "name it with --rules FILE.")
    document = load_yaml(location.read_bytes(MAX_SIDECAR_BYTES), str(location), as_typed=True)
    if not isinstance(document, YamlMap):
        raise InputError(f"{location}, line 1: this is not a rules file: it has no `rules:` key.", _EXAMPLE)
    folder = RulesFolder(folder=location.path.absolute().parent)
    file = _RulesFile.read(document, f"{location} is not a valid rules file", folder)
    return Rules({rule.name: rule for rule in file.rules}, file.allow_sources)
