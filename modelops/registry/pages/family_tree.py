"""A picture of a version's ancestry, as SVG: its bases from top to bottom, with the other parents beside them."""

from collections.abc import Iterator, Sequence
from xml.sax.saxutils import escape

from modelops.checkpoint.checkpoint import UNKNOWN
from modelops.records.ancestry import Ancestry
from modelops.records.lineage import Ancestor, Record

_MOST_ROWS, _MOST_OTHERS = 8, 3
_WIDTH, _OTHER_WIDTH, _HEIGHT, _GAP = 300, 200, 26, 26
_ARROW_X, _FIRST_OTHER_X = 24, _WIDTH + 30
_LINE = 'fill="none" stroke="#7b8a97"'


def ancestry_svg(record: Record) -> bytes:
    own = Ancestor("this version", record.layout, made_by=record.made_by)
    ancestry, chain = Ancestry.of([own, *record.ancestors], record.lines), [*reversed(record.ancestors), own]
    if len(chain) > _MOST_ROWS:
        chain = [chain[0], Ancestor(f"{len(chain) - _MOST_ROWS + 1} more"), *chain[2 - _MOST_ROWS :]]
    parts: list[str] = []
    for row, node in enumerate(chain):
        y = 1 + row * (_HEIGHT + _GAP)
        if row:
            parts += _arrow(y, node.made_by or "")
            parts += _other_parents(y, ancestry.parents_of(node)[1:])
        parts += _box(1, y, _WIDTH, node, is_own=node is own)
    width, height = _FIRST_OTHER_X + _MOST_OTHERS * (_OTHER_WIDTH + 8), len(chain) * (_HEIGHT + _GAP) - _GAP + 2
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif">'
    return "\n".join([head, *parts, "</svg>"]).encode()


def _arrow(y: int, steps: str) -> Iterator[str]:
    """Draw the arrow that ends on the box at `y`, with the names of the steps beside it."""
    yield f'<path d="M{_ARROW_X} {y - _GAP + 2}V{y - 3}m-4 -6l4 6l4 -6" {_LINE}/>'
    yield _label(_ARROW_X + 12, y - 9, steps, 130, 'font-size="12" fill="#5f7281"')


def _other_parents(y: int, others: Sequence[Ancestor]) -> Iterator[str]:
    if len(others) > _MOST_OTHERS:
        others = [*others[: _MOST_OTHERS - 1], Ancestor(f"{len(others) - _MOST_OTHERS + 1} more")]
    if others:
        yield f'<path d="M{_FIRST_OTHER_X - 2} {y + _HEIGHT // 2}H{_WIDTH + 4}m6 -4l-6 4l6 4" {_LINE}/>'
    for index, other in enumerate(others):
        yield from _box(_FIRST_OTHER_X + index * (_OTHER_WIDTH + 8), y, _OTHER_WIDTH, other, is_own=False)


def _box(x: int, y: int, width: int, node: Ancestor, *, is_own: bool) -> Iterator[str]:
    fill, stroke = ("#e3f0fb", "#2272b4") if is_own else ("#f6f7f9", "#9aa7b2")
    style = f'fill="{fill}" stroke="{stroke}"' + ' stroke-dasharray="4 3"' * bool(node.registry)
    yield f'<rect x="{x}" y="{y}" width="{width}" height="{_HEIGHT}" rx="6" {style}/>'
    layout = node.layout[:20] if node.layout and node.layout != UNKNOWN.name and width == _WIDTH else ""
    if node.registry:
        layout = "in another registry" if width == _WIDTH else "elsewhere"
    title = node.ref if node.version_id else node.ref.rpartition("/")[2]
    room = (width - 20 - 7 * len(layout)) // 8
    yield _label(x + 10, y + 17, title, room, 'font-size="12" font-weight="bold" fill="#11171c"')
    yield _label(x + width - 10, y + 17, layout, 20, 'font-size="12" fill="#445461" text-anchor="end"')


def _label(x: int, y: int, text: str, room: int, style: str) -> str:
    text = "".join(char for char in text if char.isprintable())
    if len(text) > room:
        text = f"{text[: room - 7]}…{text[-6:]}"
    return f'<text x="{x}" y="{y}" {style}>{escape(text)}</text>'
