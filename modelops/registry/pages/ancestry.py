"""A picture of a version's ancestry, as SVG."""

from xml.sax.saxutils import escape

from modelops.core.record import Ancestor, Record

_SHOWN = 4
_WIDTH, _HEIGHT, _GAP = 168, 50, 124


def ancestry_svg(record: Record) -> bytes:
    chain = [*reversed(record.ancestors), Ancestor("this version", record.layout, made_by=record.made_by)]
    if len(chain) > _SHOWN:
        chain = [chain[0], Ancestor(f"{len(chain) - _SHOWN + 1} more", made_by=chain[1].made_by), *chain[2 - _SHOWN :]]
    parts = []
    for index, node in enumerate(chain):
        x, middle = 1 + index * (_WIDTH + _GAP), 1 + _HEIGHT // 2
        fill, stroke = ("#e3f0fb", "#2272b4") if node is chain[-1] else ("#f6f7f9", "#9aa7b2")
        if index:
            parts.append(f'<path d="M{x - _GAP + 4} {middle}H{x - 5}m-7 -4l7 4l-7 4" fill="none" stroke="#7b8a97"/>')
            parts.append(_label(x - _GAP // 2, middle - 8, node.made_by or "", 19, 'font-size="11" fill="#7b8a97"'))
        parts.append(
            f'<rect x="{x}" y="1" width="{_WIDTH}" height="{_HEIGHT}" rx="6" fill="{fill}" stroke="{stroke}"/>'
        )
        title = node.ref if node.version_id else node.ref.rpartition("/")[2]
        parts.append(_label(x + _WIDTH // 2, 22, title, 20, 'font-size="13" font-weight="bold" fill="#11171c"'))
        parts.append(_label(x + _WIDTH // 2, 40, node.layout or "", 24, 'font-size="12" fill="#445461"'))
    size = f'width="{len(chain) * (_WIDTH + _GAP) - _GAP + 2}" height="{_HEIGHT + 2}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" text-anchor="middle">'
    return "\n".join([head, *parts, "</svg>"]).encode()


def _label(x: int, y: int, text: str, room: int, style: str) -> str:
    text = "".join(char for char in text if char.isprintable())
    if len(text) > room:
        text = f"{text[: room - 7]}…{text[-6:]}"
    return f'<text x="{x}" y="{y}" {style}>{escape(text)}</text>'
