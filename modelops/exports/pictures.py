"""The canvas that previews are drawn on."""

import io
import zlib

from PIL import Image, ImageDraw, ImageFont


class Canvas:
    def __init__(self, width: int, height: int, mode: str = "RGB", paper: str | int = "white") -> None:
        self.image = Image.new(mode, (width, height), paper)
        self.draw = ImageDraw.Draw(self.image)
        self._font = ImageFont.load_default(13)

    def label(self, x: int, y: int, text: str, colour: str | int = "#222222") -> None:
        # Pillow's own font has little beyond ASCII.
        self.draw.text((x, y), text.encode("unicode_escape").decode()[:120], colour, self._font)

    def png(self) -> bytes:
        buffer = io.BytesIO()
        buffer.name = "picture.png"  # given `format=` instead of a name, Pillow would first import four other formats
        self.image.save(buffer, compress_type=zlib.Z_RLE)
        return buffer.getvalue()
