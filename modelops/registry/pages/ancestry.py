"""An SVG picture of a version's ancestry: its base parents in a row, with other parents below each base."""

from collections.abc import Iterator, Sequence
from xml.sax.saxutils import escape

from modelops.core.ancestry import Ancestry
from modelops.core.record import Ancestor, Record

_COLUMNS, _ROWS = 5, 4
_WIDTH, _HEIGHT, _GAP, _ROW_GAP = 168, 50, 140, 10
_ARROW = 'fill="none" stroke="#7b8a97"'


def ancestry_svg(record: Record) -> bytes:
    own = Ancestor("this version", record.layout, made_by=record.made_by)
    ancestry, chain = Ancestry.of([own, *record.ancestors], record.lines), [*reversed(record.ancestors), own]
    if len(chain) > _COLUMNS:
        hidden = Ancestor(f"{len(chain) - _COLUMNS + 1} more", made_by=chain[1].made_by)
        chain = [chain[0], hidden, *chain[2 - _COLUMNS :]]
    parts, rows = list[str](), 1
    for column, node in enumerate(chain):
        x = 1 + column * (_WIDTH + _GAP)
        if column:
            others = _shown(ancestry.parents_of(node)[1:])
            parts += _arrows(x, node.made_by or "", len(others))
            for row, other in enumerate(others, 1):
                parts += _box(x - _WIDTH - _GAP, _top(row), other, is_own=False)
            rows = max(rows, 1 + len(others))
        parts += _box(x, _top(0), node, is_own=node is own)
    size = f'width="{len(chain) * (_WIDTH + _GAP) - _GAP + 2}" height="{_top(rows) - _ROW_GAP + 1}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" text-anchor="middle">'
    return "\n".join([head, *parts, "</svg>"]).encode()


def _shown(others: Sequence[Ancestor]) -> Sequence[Ancestor]:
    return others if len(others) < _ROWS else [*others[: _ROWS - 2], Ancestor(f"{len(others) - _ROWS + 2} more")]


def _top(row: int) -> int:
    return 1 + row * (_HEIGHT + _ROW_GAP)


def _arrows(x: int, made_by: str, others: int) -> Iterator[str]:
    """Draw the arrows into the box at `x`, from its base parent and from the `others` boxes below the base."""
    start, middle = x - _GAP + 4, _top(0) + _HEIGHT // 2
    yield f'<path d="M{start} {middle}H{x - 5}m-7 -4l7 4l-7 4" {_ARROW}/>'
    for row in range(1, others + 1):
        yield f'<path d="M{start} {_top(row) + _HEIGHT // 2}H{x - 16}V{middle}" {_ARROW}/>'
    steps = made_by.split(", ")
    lines = steps if len(steps) <= 2 else [steps[0], f"and {len(steps) - 1} more"]
    for text, y in zip(lines, (middle - 8, middle + 16), strict=False):
        yield _label(x - _GAP // 2 - 6, y, text, 26, 'font-size="10" fill="#7b8a97"')


def _box(x: int, y: int, node: Ancestor, *, is_own: bool) -> Iterator[str]:
    fill, stroke = ("#e3f0fb", "#2272b4") if is_own else ("#f6f7f9", "#9aa7b2")
    yield f'<rect x="{x}" y="{y}" width="{_WIDTH}" height="{_HEIGHT}" rx="6" fill="{fill}" stroke="{stroke}"/>'
    title = node.ref if node.version_id else node.ref.rpartition("/")[2]
    yield _label(x + _WIDTH // 2, y + 21, title, 20, 'font-size="13" font-weight="bold" fill="#11171c"')
    yield _label(
        x + _WIDTH // 2,
        y + 39,
        "" if node.layout in (None, "unknown") else str(node.layout),
        24,
        'font-size="12" fill="#445461"',
    )


def _label(x: int, y: int, text: str, room: int, style: str) -> str:
    text = "".join(char for char in text if char.isprintable())
    if len(text) > room:
        text = f"{text[: room - 7]}…{text[-6:]}"
    return f'<text x="{x}" y="{y}" {style}>{escape(text)}</text>'
