"""YAML as people write it, read with the line of every key so that messages can point at it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import date
from itertools import islice
from types import MappingProxyType
from typing import Any

import yaml

from modelops.base import limits
from modelops.base.bounds import check_bounds, too_deep, too_long
from modelops.base.errors import InputError
from modelops.base.text import decode_text, suggest

_MAX_NODES = 1_000_000


class Bare(str):
    """The text of an unquoted value that YAML reads as a number, a boolean or a date, such as `1.10` or `on`."""

    parsed: Any


class YamlMap(dict[Any, Any]):
    """A mapping that knows where it and its keys were written."""

    file = ""
    line = 0
    lines: Mapping[Any, int] = MappingProxyType({})
    item_lines: Mapping[Any, Sequence[int]] = MappingProxyType({})
    """For each key that holds a list, the lines of its items."""
    null_words: frozenset[Any] = frozenset()
    """The keys whose value is written as `null` or `~`, and not just left out."""

    def where(self, key: Any = None, index: int | None = None) -> str:
        """Return the file and line of the mapping, of one of its keys, or of an item in that key's list."""
        items = self.item_lines.get(key, ())
        line = items[index] if index is not None and index < len(items) else self.lines.get(key, self.line)
        return f"{self.file}, line {line}" if self.file else ""

    def locate(self, error: InputError, key: Any = None, index: object = None) -> InputError:
        return located(self.where(key, index if isinstance(index, int) else None), error)

    def with_known_keys(self, known: Iterable[str], problems: list[InputError]) -> "YamlMap":
        """A copy whose keys are spelled as in `known`, whatever their case. Other keys are added to `problems`."""
        names = {name.lower().replace("-", "_"): name for name in known}
        result = YamlMap()
        result.file, result.line = self.file, self.line
        result.lines = lines = {}
        result.item_lines = item_lines = {}
        for key, value in self.items():
            name = names.get(str(key).lower().replace("-", "_"))
            if name is None:
                hint = suggest(str(key), names.values())
                problems.append(InputError(f"{self.where(key)}: there is no key '{key}'.", hint))
            elif name in result:
                problems.append(InputError(f"{self.where(key)}: '{name}' is given twice."))
            else:
                result[name], lines[name] = value, self.lines.get(key, self.line)
                item_lines[name] = self.item_lines.get(key, ())
        return result


def located(where: str, error: InputError) -> InputError:
    """Return `error` with `where` before its message, unless it names a line of that file already."""
    is_located = error.message.startswith(f"{where.rpartition(', line ')[0]}, line")
    return InputError(f"{where}: {error.message}", error.hint) if where and not is_located else error


def load_yaml(raw: bytes, name: str, *, repeated_keys: bool = False, as_typed: bool = False) -> Any:
    """Parse one document, with each mapping as a `YamlMap`.

    Set `repeated_keys` for a file that another program also reads, to parse it as PyYAML does: the last of a repeated
    key wins, and 010 is 8. Otherwise both are errors.

    With `as_typed`, a number, a boolean or a date stays the text that was typed, as a `Bare`. Whoever expects one of
    those asks for it with `parsed`.
    """
    text = decode_text(raw, name)
    try:
        loader = _Loader(text, name, repeated_keys, as_typed)
        _check_length(text, name)
        if (root := loader.get_single_node()) is None:
            return None
        _check_expansion(root, name)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        place = f"{name}, line {error.problem_mark.line + 1}" if error.problem_mark else name
        if "'\\t'" in str(error.problem):
            raise InputError(f"{place}: it has a tab outside quotes.", "replace the tab with spaces.") from None
        raise InputError(f"{place}: this is not valid YAML: {error.problem}.") from None
    except RecursionError:
        raise too_deep(name) from None
    except (yaml.YAMLError, ValueError, TypeError, KeyError, AttributeError, IndexError, OverflowError) as error:
        raise InputError(f"{name} is not valid YAML: {' '.join(str(error).split())}.") from None


def parsed(value: Any) -> Any:
    """Return `value` with YAML's own reading in place of every `Bare`."""
    if isinstance(value, dict):
        return {parsed(key): parsed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [parsed(item) for item in value]
    return value.parsed if isinstance(value, Bare) else value


def plain(value: Any) -> Any:
    """Return `value` with ordinary dicts in place of `YamlMap`s, ready to be dumped."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list) else value


def dump_yaml(value: Any) -> bytes:
    return yaml.safe_dump(plain(value), sort_keys=False, allow_unicode=True, default_flow_style=None).encode()


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str, file: str, repeated_keys: bool, as_typed: bool) -> None:
        super().__init__(text)
        self._file, self._repeated_keys, self._as_typed = file, repeated_keys, as_typed

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        value = super().construct_object(node, deep)
        if not (self._as_typed and isinstance(node, yaml.ScalarNode) and isinstance(value, int | float | date)):
            return value
        bare = Bare(node.value)
        # Nobody who writes 1:30 means YAML's base 60.
        bare.parsed = node.value if ":" in node.value and not isinstance(value, date) else value
        return bare

    def mapping(self, node: yaml.MappingNode) -> YamlMap:
        result = YamlMap()
        result.file, result.line = self._file, node.start_mark.line + 1
        result.lines = lines = {}
        result.item_lines = item_lines = {}
        written = {id(key) for key, _ in node.value}
        self.flatten_mapping(node)
        own, null_words = set(), set()
        for key_node, value_node in node.value:
            key, line = self.construct_object(key_node, deep=True), key_node.start_mark.line + 1
            if key is None and self._as_typed:
                key = key_node.value
            if value_node.tag == "tag:yaml.org,2002:null" and value_node.value:
                null_words.add(key)
            if id(key_node) in written:
                if key in own and not self._repeated_keys:
                    raise InputError(f"{self._file}, line {line}: '{key}' is given twice.", "remove one of them.")
                own.add(key)
            result[key], lines[key] = self.construct_object(value_node, deep=True), line
            if isinstance(value_node, yaml.SequenceNode):
                item_lines[key] = [item.start_mark.line + 1 for item in value_node.value]
        result.null_words = frozenset(null_words)
        return result

    def integer(self, node: yaml.ScalarNode) -> int:
        where = f"{self._file}, line {node.start_mark.line + 1}"
        if len(node.value.lstrip("+-")) > limits.MAX_DIGITS:
            raise too_long(where)
        check_bounds(number := int(self.construct_yaml_int(node)), where)
        if not self._repeated_keys and re.fullmatch(r"0[0-9]+", node.value) and number != int(node.value):
            raise InputError(
                f"{where}: YAML reads {node.value} as the octal number {number}.",
                "leave out the leading zero, or put the value in quotes.",
            )
        return number


_Loader.add_constructor("tag:yaml.org,2002:map", _Loader.mapping)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.integer)


def _check_length(text: str, name: str) -> None:
    """Refuse a long text that has too many values. libyaml counts them quickly, without building any."""
    if len(text) > _MAX_NODES // 2:
        with suppress(yaml.YAMLError):  # the loader reports syntax errors
            events = yaml.parse(text, yaml.CSafeLoader)
            if next(islice((event for event in events if isinstance(event, yaml.NodeEvent)), _MAX_NODES, None), None):
                raise _too_many(name)


def _check_expansion(root: yaml.Node, name: str) -> None:
    """Refuse a document whose aliases expand to too many values, or to a value that contains itself."""
    pending = [(root, 0)]
    for _ in range(_MAX_NODES):
        if not pending:
            return
        node, depth = pending.pop()
        if depth > limits.MAX_DEPTH:
            raise RecursionError
        if isinstance(node, yaml.MappingNode):
            pending += [(part, depth + 1) for pair in node.value for part in pair]
        elif isinstance(node, yaml.SequenceNode):
            pending += [(item, depth + 1) for item in node.value]
        if len(pending) > _MAX_NODES:
            break
    raise _too_many(name)


def _too_many(name: str) -> InputError:
    return InputError(f"{name} stands for more than {_MAX_NODES:,} values, which is the limit.")
