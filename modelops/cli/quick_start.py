"""Reading a command line without pydantic, which typer imports even to convert text to text.

That import takes as long as the data of a small export. Other commands need pydantic anyway, so only exports use this.
"""

import re
from typing import Any, get_args, get_type_hints

from typer.core import TyperCommand, TyperGroup

_NUMERALS = {int: r"[0-9]{1,18}", float: r"[0-9]{1,18}(\.[0-9]{1,18})?"}
_LEFT_TO_TYPER = object()


class QuickGroup(TyperGroup):
    def get_help_option(self, ctx: Any) -> Any:
        # typer lets a flag's False through unconverted, but its own --help defaults to None.
        if option := super().get_help_option(ctx):
            option.default = False
        return option


class QuickCommand(TyperCommand):
    """Takes text, flags, exact choices and plain numerals. typer reads any other line, and so words every error.

    It goes by the parameters' types alone, so an option must have no range, callback or environment variable.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given, extra, _ = self.make_parser(ctx).parse_args(list(args))
        hints = get_type_hints(self.callback)
        values = {param.name: _value(given.get(param.name), param, hints[param.name]) for param in self.params}
        if extra or "help" in given or _LEFT_TO_TYPER in values.values():
            return super().parse_args(ctx, args)
        ctx.params.update(values)
        return []


def _value(given: str | bool | None, param: Any, hint: Any) -> object:
    if given is None:
        return _LEFT_TO_TYPER if param.required else param.default
    allowed = get_args(hint) or (hint,)  # a union's types, or a Literal's choices
    if type(given) in allowed or given in allowed:
        return given
    for number, numeral in _NUMERALS.items():
        if number in allowed and re.fullmatch(numeral, str(given)):
            return number(given)
    return _LEFT_TO_TYPER
