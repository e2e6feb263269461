"""Flags that take one value, but were given several times."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from modelops.base.errors import InputError
from modelops.base.text import without_credentials


def check_repeats(command: Any, args: Sequence[str], parent: Any = None) -> list[str]:
    """Return a warning for each single-value flag that `args` repeat, for `command` or its chosen subcommand.

    The command's own parser reads `args`, so a value that looks like a flag is not taken for one. That parser does not
    know a step's flags, and any other mistake is left for the real parse to report.

    Raises:
        InputError: `--model` is repeated. Whoever meant both models would get a result made from one.
    """
    context = command.context_class(command, parent=parent, resilient_parsing=True, **command.context_settings)
    values, rest, given = command.make_parser(context).parse_args(list(args))
    warnings = []
    for option, count in Counter(given).items():
        if count == 1 or option.multiple or option.is_flag or option.count:
            continue
        flag = option.opts[0]
        if flag == "--model":
            raise InputError(
                f"--model was given {count} times, but a command works on one model.", "run it once for each model."
            )
        last = without_credentials(str(values[option.name]))
        warnings.append(f"{flag} was given {count} times, and only the last value counts: '{last}'.")
    if rest and (subcommand := getattr(command, "commands", {}).get(rest[0])):
        warnings += check_repeats(subcommand, rest[1:], context)
    return warnings
