"""Whole-number arithmetic in sizes, counts and placeholders. It is parsed, and never run as Python."""

import ast
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from modelops.base import limits
from modelops.base.errors import InputError

_NAME = re.compile(r"\b[^\W\d]\w*(?:\.\w+)*")
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}
_NODES = (ast.BinOp, ast.Name, ast.Load, *_OPERATORS)


@dataclass(frozen=True)
class Expression:
    text: str
    names: tuple[str, ...]
    _tree: ast.expr = field(compare=False, repr=False)

    @classmethod
    def parse(cls, given: object) -> "Expression":
        text = " ".join(str(given).split())
        if len(text) > limits.MAX_EXPRESSION:
            raise InputError(f"'{text[:30]}...' has over {limits.MAX_EXPRESSION} characters, which is the limit.")
        # Numbering the names lets one be a word that Python reserves, such as `in`.
        names = tuple(dict.fromkeys(_NAME.findall(text)))
        try:
            tree = ast.parse(_NAME.sub(lambda name: f"_{names.index(name[0])}", text), mode="eval").body
        except (SyntaxError, ValueError):
            tree = None
        if tree is None or not all(map(_is_allowed, ast.walk(tree))):
            raise InputError(f"'{text}' is not an expression.", "use whole numbers, names, + - * // and brackets.")
        return cls(text, names, tree)

    def value(self, look_up: Callable[[str], int]) -> int:
        def of(node: ast.expr) -> int:
            if isinstance(node, ast.BinOp):
                number = _OPERATORS[type(node.op)](of(node.left), of(node.right))
            else:
                number = look_up(self.names[int(node.id[1:])]) if isinstance(node, ast.Name) else ast.literal_eval(node)
            if not limits.is_count(abs(number)):
                raise InputError(f"'{self.text}' is too large.")
            return number

        try:
            return of(self._tree)
        except ZeroDivisionError:
            raise InputError(f"'{self.text}' divides by zero.") from None


def _is_allowed(node: ast.AST) -> bool:
    return type(node.value) is int if isinstance(node, ast.Constant) else isinstance(node, _NODES)
