"""Tables that fit the terminal's width."""

import shutil
from collections.abc import Iterable, Sequence

from modelops.cli.replies import columns

_NARROWEST = 12
_ROWS = 20


def fitted(rows: Sequence[Sequence[object]], everything: bool) -> list[str]:
    """Format the first rows to fit the terminal, cutting the middle out of long cells. `everything` cuts nothing."""
    if everything:
        return columns(rows)
    cells, room = [[str(cell) for cell in row] for row in rows[:_ROWS]], _width()
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    while 0 < room < sum(widths) + 2 * len(widths) and max(widths) > _NARROWEST:
        widths[widths.index(max(widths))] -= 1
    more = [f"  and {len(rows) - _ROWS:,} more; --all lists them"] if len(rows) > _ROWS else []
    return columns([list(map(_shortened, row, widths)) for row in cells]) + more


def cut_to_width(lines: Iterable[str], everything: bool) -> str:
    room = 0 if everything else _width()
    return "\n".join(f"{line[: room - 1]}…" if 0 < room < len(line) else line for line in lines)


def _width() -> int:
    """Return `COLUMNS` or the terminal's width. Without either, as in a pipe, it is 0 and nothing is cut."""
    return shutil.get_terminal_size((0, 0)).columns


def _shortened(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width // 2]}…{text[width // 2 + 1 - width :]}"
