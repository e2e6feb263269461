"""Refs: the ways to say where a checkpoint is."""

import os
import re
from dataclasses import dataclass
from typing import TypeAlias
from urllib.parse import quote, unquote

from modelops.base.errors import InputError
from modelops.base.text import short_text, without_credentials

_FORMS = (
    "a ref is NAME@v1, NAME@ALIAS, NAME@latest, models:/NAME/1, runs:/RUN/PATH, hf://OWNER/REPO, s3://..., https://... "
    "or a path."
)
_HUB = re.compile(r"hf://([\w.\-]+/[\w.\-]+)(?:@(refs/pr/[0-9]+|[^/\s]+))?(?:/(.*))?", re.I)
_ALIAS = re.compile(r"[\w\-]{1,255}")
_NUMBER = re.compile(r"[vV]([0-9]+)")
_SELECTOR = re.compile(f"{_ALIAS.pattern}|{_NUMBER.pattern}")
_MAX_VERSION = 2**31 - 1
"""MLflow keeps a version's number in an SQL INTEGER."""
_RUN_ID = re.compile(r"[a-zA-Z0-9][\w\-]{0,255}")
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.\-]+):/")


@dataclass(frozen=True)
class VersionRef:
    name: str
    selector: int | str
    """A version number, an alias, or `latest`."""

    def __str__(self) -> str:
        return f"{self.name}@v{self.selector}" if isinstance(self.selector, int) else f"{self.name}@{self.selector}"


@dataclass(frozen=True)
class ArtifactRef:
    """A `runs:/` path or a logged model: something that only MLflow can find."""

    uri: str

    def __str__(self) -> str:
        return self.uri


@dataclass(frozen=True)
class FileRef:
    """A path, or a URL that may hold credentials."""

    uri: str

    def __str__(self) -> str:
        return without_credentials(self.uri)


@dataclass(frozen=True)
class HubPath:
    """A place in a model repository on the Hugging Face Hub."""

    repo: str
    revision: str | None = None
    path: str = ""

    @classmethod
    def parse(cls, uri: str) -> "HubPath":
        found, hint = (
            _HUB.fullmatch(uri),
            "write hf://OWNER/REPO[@REVISION][/PATH], such as hf://openai-community/gpt2.",
        )
        if not found or found[1].partition("/")[0] in ("models", "datasets", "spaces", "buckets"):
            raise InputError(f"'{without_credentials(uri)}' does not name a model repository on the Hub.", hint)
        return cls(found[1], found[2] and unquote(found[2]), (found[3] or "").strip("/"))

    def __str__(self) -> str:
        revision = f"@{quote(self.revision, safe='')}" if self.revision else ""
        return f"hf://{self.repo}{revision}/{self.path}".rstrip("/")


Ref: TypeAlias = VersionRef | ArtifactRef | FileRef


def parse_ref(ref: str | os.PathLike[str]) -> Ref:
    """Parse a ref. Text like `NAME@SELECTOR` is a registry version, so write `./a@b` for a file of that name."""
    if not isinstance(ref, str):
        return FileRef(os.path.abspath(ref))
    text = ref.strip()
    if not text or "\0" in text:
        raise InputError(f"{ref!r} is not a ref.", _FORMS)
    if found := _SCHEME.match(text):
        scheme, rest = found[1].lower(), text[found.end() :]
        if scheme == "models":
            return _models_ref(text, rest.strip("/"))
        if scheme == "runs" and rest.strip("/"):
            if not _RUN_ID.fullmatch(run := rest.strip("/").partition("/")[0]):
                raise InputError(f"{short_text(run)} is not a run's id.", _FORMS)
            return ArtifactRef(f"runs:/{rest.strip('/')}")
        if scheme == "hf":
            return FileRef(str(HubPath.parse(text)))
        if scheme in ("s3", "http", "https", "file") and rest.startswith("/"):
            return FileRef(f"{scheme}:/{rest}")
        raise InputError(f"modelops cannot read '{without_credentials(text)}'.", _FORMS)
    name, at, selector = text.rpartition("@")
    if at and name and "/" not in text and _SELECTOR.fullmatch(selector):
        return VersionRef(name, _selector(selector))
    return FileRef(ref)


def _selector(text: str) -> int | str:
    if number := _NUMBER.fullmatch(text):
        if len(digits := number[1].lstrip("0") or "0") > 10 or int(digits) > _MAX_VERSION:
            raise InputError(f"no version has the number {short_text(digits)}.", f"the highest is {_MAX_VERSION:,}.")
        return int(digits)
    return "latest" if text.lower() == "latest" else text


def _models_ref(text: str, rest: str) -> Ref:
    name, slash, tail = rest.partition("/")
    if slash and re.fullmatch(r"[vV]?[0-9]+|(?i:latest)", tail):
        return VersionRef(unquote(name), _selector(f"v{tail}" if tail.isdigit() else tail))
    name, at, alias = rest.rpartition("@")
    if at and name and not slash and _SELECTOR.fullmatch(alias):
        return VersionRef(unquote(name), _selector(alias))
    if re.fullmatch(r"m-[0-9a-f]{32}", rest):
        return ArtifactRef(f"models:/{rest}")
    raise InputError(f"'{text}' does not name one version.", _FORMS)


def check_model_name(name: str) -> None:
    if not name.strip() or name in (".", "..") or len(name) > 256 or re.search(r"[/:\x00-\x1f]", name):
        raise InputError(f"{name!r} cannot be a model's name.", "a name has 1 to 256 characters, without / or :.")
    if name.startswith(".."):
        raise InputError(f"{name!r} cannot be a model's name.", "MLflow refuses a name that starts with two dots.")
    if name[0].isspace():
        raise InputError(f"{name!r} cannot be a model's name.", "a ref cannot start with a space, so leave it out.")


def check_alias(alias: str) -> None:
    if _NUMBER.fullmatch(alias) or alias.lower() == "latest":
        raise InputError(f"MLflow reserves the alias '{alias}'.", "choose another, such as 'candidate'.")
    if not _ALIAS.fullmatch(alias):
        raise InputError(f"'{alias}' cannot be an alias.", "an alias is made of letters, digits, _ and -.")
