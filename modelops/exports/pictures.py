"""The canvas that previews are drawn on."""

import io

from PIL import Image, ImageDraw, ImageFont


class Canvas:
    def __init__(self, width: int, height: int) -> None:
        self.image = Image.new("RGB", (width, height), "white")
        self.draw = ImageDraw.Draw(self.image)
        self._font = ImageFont.load_default(13)

    def label(self, x: int, y: int, text: str, colour: str = "#222222") -> None:
        # Pillow's own font has little beyond ASCII.
        self.draw.text((x, y), text.encode("unicode_escape").decode()[:120], colour, self._font)

    def png(self) -> bytes:
        buffer = io.BytesIO()
        self.image.save(buffer, "PNG", compress_level=1)
        return buffer.getvalue()
