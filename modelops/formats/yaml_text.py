"""YAML as people write it, read with the line of every key so that messages can point at it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import yaml

from modelops.core import limits
from modelops.core.errors import InputError
from modelops.core.text import decode_text, lookalike_hint, suggest

_MAX_NODES = 1_000_000


class YamlMap(dict[Any, Any]):
    """A mapping that knows where it and its keys were written."""

    file = ""
    line = 0
    lines: dict[Any, int]
    item_lines: Mapping[Any, Sequence[int]] = MappingProxyType({})
    """For each key that holds a list, the lines of its items."""

    def where(self, key: Any = None, index: int | None = None) -> str:
        """The place of the mapping, of one of its keys, or of an item in that key's list."""
        items = self.item_lines.get(key, ())
        line = items[index] if index is not None and index < len(items) else self.lines.get(key, self.line)
        return f"{self.file}, line {line}"

    def with_known_keys(self, known: Iterable[str], problems: list[InputError]) -> "YamlMap":
        """A copy whose keys are spelled as in `known`, whatever their case. Other keys are added to `problems`."""
        names = {name.lower().replace("-", "_"): name for name in known}
        result = YamlMap()
        result.file, result.line, result.lines = self.file, self.line, {}
        result.item_lines = item_lines = {}
        for key, value in self.items():
            name = names.get(str(key).lower().replace("-", "_"))
            if name is None:
                hint = suggest(str(key), names.values())
                problems.append(InputError(f"{self.where(key)}: there is no key '{key}'.", hint))
            elif name in result:
                problems.append(InputError(f"{self.where(key)}: '{name}' is given twice."))
            else:
                result[name], result.lines[name] = value, self.lines.get(key, self.line)
                item_lines[name] = self.item_lines.get(key, ())
        return result


def load_yaml(raw: bytes, name: str, *, repeated_keys: bool = False) -> Any:
    """Parse one document, with each mapping as a `YamlMap`.

    `repeated_keys` is for a file that another program reads too, and takes it as PyYAML does: the last of a
    repeated key wins, and 010 is 8. Otherwise both are errors.
    """
    text = decode_text(raw, name)
    try:
        try:
            return _load(text, name, repeated_keys)
        except yaml.scanner.ScannerError:
            if "\t" not in text:
                raise
            return _load(_without_tabs(text, name), name, repeated_keys)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{name}{line}: this is not valid YAML: {error.problem}.", lookalike_hint(text)) from None
    except RecursionError:
        raise InputError(f"{name} nests values too deeply.") from None
    except (yaml.YAMLError, ValueError, TypeError, KeyError, AttributeError, IndexError, OverflowError) as error:
        raise InputError(f"{name} is not valid YAML: {' '.join(str(error).split())}.") from None


def plain(value: Any) -> Any:
    """The same value made of ordinary dicts, ready to be dumped."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list) else value


def dump_yaml(value: Any) -> bytes:
    return yaml.safe_dump(plain(value), sort_keys=False, allow_unicode=True, default_flow_style=None).encode()


def _without_tabs(text: str, name: str) -> str:
    """Tabs between tokens become spaces. In indentation their width would be a guess."""
    lines = text.split("\n")
    for number, line in enumerate(lines, 1):
        if re.match(r" *\t\s*[^\s#]", line):
            raise InputError(f"{name}, line {number}: it is indented with a tab.", "YAML is indented with spaces.")
    outside_quotes = re.compile(r"""("(?:[^"\\]|\\.)*"|'[^']*')|\t""")
    return "\n".join(outside_quotes.sub(lambda found: found[1] or " ", line) for line in lines)


def _load(text: str, name: str, repeated_keys: bool) -> Any:
    class Loader(yaml.SafeLoader):
        pass

    def mapping(loader: yaml.SafeLoader, node: yaml.MappingNode) -> YamlMap:
        result = YamlMap()
        result.file, result.line, result.lines = name, node.start_mark.line + 1, {}
        result.item_lines = item_lines = {}
        written = {id(key) for key, _ in node.value}
        loader.flatten_mapping(node)
        own = set()
        for key_node, value_node in node.value:
            key, line = loader.construct_object(key_node, deep=True), key_node.start_mark.line + 1
            if id(key_node) in written:
                if key in own and not repeated_keys:
                    raise InputError(f"{name}, line {line}: '{key}' is given twice.", "remove one of them.")
                own.add(key)
            result[key], result.lines[key] = loader.construct_object(value_node, deep=True), line
            if isinstance(value_node, yaml.SequenceNode):
                item_lines[key] = [item.start_mark.line + 1 for item in value_node.value]
        return result

    def integer(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> int:
        number = int(loader.construct_yaml_int(node))
        if not repeated_keys and re.fullmatch(r"0[0-9]+", node.value) and number != int(node.value):
            raise InputError(
                f"{name}, line {node.start_mark.line + 1}: YAML reads {node.value} as the octal number {number}.",
                "leave out the leading zero, or put the value in quotes.",
            )
        return number

    Loader.add_constructor("tag:yaml.org,2002:map", mapping)
    Loader.add_constructor("tag:yaml.org,2002:int", integer)
    loader = Loader(text)
    root = loader.get_single_node()
    if root is None:
        return None
    _check_size(root, name)
    return loader.construct_document(root)


def _check_size(root: yaml.Node, name: str) -> None:
    """Aliases let a few lines stand for billions of values, or for a value that contains itself."""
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
    raise InputError(f"{name} stands for more than {_MAX_NODES:,} values, which is the limit.")
