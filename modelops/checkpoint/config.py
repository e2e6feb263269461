"""The configs that describe a checkpoint's networks, such as a model folder's config.json."""

import json
import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from modelops.base.bounds import load_json
from modelops.base.text import decode_text, invalid_json, refuse_pointer

Config: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True)
class Configs:
    """The configs among a checkpoint's sidecars. Each is parsed only when it is asked for."""

    sidecars: Mapping[str, bytes]
    entries: Mapping[str, str | None]
    """Maps each of a model folder's configs to the entry that it describes, or to None for the whole."""

    def named(self, name: str) -> dict[str, str | None]:
        """Return the `entries` with the file name `name`. Outside a model folder, the sidecar of that name counts."""
        paths = self.entries or dict.fromkeys(self.sidecars)
        return {path: entry for path, entry in paths.items() if posixpath.basename(path) == name}

    def of(self, entry: str = "model") -> tuple[str | None, dict[str, Any]]:
        """The path and the contents of the config.json that describes a top-level entry, or None and an empty dict."""
        for path, described in self.named("config.json").items():
            if described in (None, entry) and isinstance(config := parse_json(self.sidecars[path], path), dict):
                return path, config
        return None, {}

    @property
    def is_quantised(self) -> bool:
        return any(parse_json(self.sidecars[path], path).get("quantization_config") for path in self.entries)


def parse_json(raw: bytes, name: str) -> Any:
    try:
        return load_json(decode_text(raw, name), name)
    except json.JSONDecodeError as error:
        refuse_pointer(raw, name)
        raise invalid_json(name, error, "copy or download the file again.") from None


def dump_json(value: Any, *, sort_keys: bool = False) -> bytes:
    """Serialise `value` as JSON, formatted as Hugging Face's libraries format it."""
    return (json.dumps(value, indent=2, sort_keys=sort_keys) + "\n").encode()


def setting(config: Config, name: str, default: Any = None) -> Any:
    """Look up a setting in `config`, or else in `text_config`, which holds a multi-part model's text settings."""
    text = config.get("text_config")
    return config.get(name, text.get(name, default) if isinstance(text, Mapping) else default)


def label_count(config: Config) -> Any:
    """Return the number of labels that transformers takes from a model's config."""
    labels = config.get("id2label")
    return len(labels) if isinstance(labels, dict) else config.get("num_labels", 2)


def is_for_transformers(config: Config) -> bool:
    return "model_type" in config or "architectures" in config


def class_name(config: Config) -> str | None:
    listed = config.get("architectures")
    return str(listed[0]) if isinstance(listed, list) and listed else None


def nested(config: Config) -> Iterator[Config]:
    """Yield `config` and each config within it, such as an encoder's and a decoder's."""
    yield config
    for item in config.values():
        if isinstance(item, Mapping):
            yield from nested(item)
