"""Tables that fit the terminal's width."""

import shutil
from collections.abc import Iterable, Sequence

from modelops.cli.replies import first_rows

_NARROWEST = 12


def fitted(rows: Sequence[Sequence[object]], everything: bool) -> list[str]:
    """Format the first rows to fit the terminal, cutting the middle out of long cells. `everything` cuts nothing."""
    cells = [[str(cell) for cell in row] for row in rows]
    if everything or not cells or not (room := _width()):
        return first_rows(cells, everything)
    widths = [max(map(len, column)) for column in zip(*cells[:20], strict=True)]
    while sum(widths) + 2 * len(widths) > room and max(widths) > _NARROWEST:
        widths[widths.index(max(widths))] -= 1
    return first_rows([list(map(_shortened, row, widths)) for row in cells], everything)


def cut_to_width(lines: Iterable[str], everything: bool) -> str:
    room = 0 if everything else _width()
    return "\n".join(f"{line[: room - 1]}…" if 0 < room < len(line) else line for line in lines)


def _width() -> int:
    """Return `COLUMNS` or the terminal's width. Without either, as in a pipe, it is 0 and nothing is cut."""
    return shutil.get_terminal_size((0, 0)).columns


def _shortened(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width // 2]}…{text[width // 2 + 1 - width :]}"
