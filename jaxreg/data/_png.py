"""What Pillow refuses or leaves undone in a PNG file."""

import io
import os
import struct
import zlib
from pathlib import Path

from PIL import PngImagePlugin
from PIL.ImageFile import ImageFile

Colour = int | tuple[int, ...]
_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_METADATA = (b"tEXt", b"zTXt", b"iTXt", b"iCCP")
# The brightest value of the greys that Pillow stretches to 8 bits.
_SHALLOW = {"L;2": 3, "L;4": 15}


def without_large_metadata(path: Path) -> Path | io.BytesIO:
    """The file, or a copy without the texts and colour profiles that are over Pillow's limits.

    Those limits are global, so they are not raised. Nothing here needs what is left out.
    """
    with path.open("rb") as file:
        if file.read(len(_SIGNATURE)) != _SIGNATURE:
            return path
        # A chunk is its length, its kind, its content and a checksum of four bytes.
        large = []
        while len(head := file.read(8)) == 8 and head[4:] != b"IEND":
            (length, kind), start = struct.unpack(">I4s", head), file.tell() - 8
            if kind in _METADATA and (
                length > PngImagePlugin.MAX_TEXT_MEMORY or _unpacks_large(kind, file.read(length))
            ):
                large.append((start, length + 12))
            file.seek(start + length + 12)
        if not large:
            return path
        copy = io.BytesIO()
        file.seek(0)
        for start, size in large:
            copy.write(file.read(start - file.tell()))
            file.seek(size, os.SEEK_CUR)
        copy.write(file.read())
    copy.seek(0)
    return copy


def _unpacks_large(kind: bytes, content: bytes) -> bool:
    _, _, rest = content.partition(b"\0")
    if kind == b"tEXt" or (kind == b"iTXt" and rest[:1] == b"\0"):  # These are not compressed.
        return False
    # The method comes first. International text also has a flag, a language and a second name.
    packed = rest[2:].split(b"\0", 2)[-1] if kind == b"iTXt" else rest[1:]
    limit = PngImagePlugin.MAX_TEXT_CHUNK
    try:
        return len(zlib.decompressobj().decompress(packed, limit)) == limit
    except zlib.error:
        return False  # Pillow passes over it.


def transparent_colour(image: ImageFile) -> Colour | None:
    """The one colour that stands for no pixel, on the scale of the pixels. Ask before decoding."""
    colour = image.info.get("transparency")
    if image.mode == "P" or colour is None:
        return None
    brightest = _SHALLOW.get(str(image.tile[0].args), 0) if image.tile else 0
    return colour * 255 // brightest if brightest and colour <= brightest else colour
