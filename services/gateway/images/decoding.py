"""From a picture's file to its tiles, with Pillow. Only this module needs the extra [vision].

A picture is taken as a viewer shows it: turned as its EXIF says, on white where it is transparent,
and by its first frame. As in transformers, colour profiles are ignored.
"""

import contextlib
import io

import numpy as np
from PIL import ExifTags, Image

from sluice.services.gateway.http import limits
from sluice.services.gateway.images.sources import PictureError
from sluice.shared.vision.config import PictureLayout

Opened = Image.Image
FORMATS = ["PNG", "JPEG", "WEBP", "GIF"]
TURNS = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
JPEG_SCAN = b"\xff\xda"
PNG_START, PNG_NOTES = b"\x89PNG\r\n\x1a\n", (b"iCCP", b"iTXt", b"tEXt", b"zTXt")
OLD_EXIF = b"Raw profile type exif\0"  # the note in which ImageMagick keeps it
TOO_LARGE = f"The most is {limits.MAX_IMAGE_PIXELS}, and {limits.MAX_IMAGE_SIDE} a side."


def open_picture(data: bytes) -> Opened:
    """Read a file's header, and refuse a picture that would cost too much to decode."""
    data = _without_notes(data) if data.startswith(PNG_START) else data
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise PictureError(f"has too many pixels. {TOO_LARGE}") from error
    except Exception as error:  # a decoder can fail in any way
        raise PictureError("is not a PNG, JPEG, WebP or GIF file, or is damaged.") from error
    width, height = image.size
    if width * height > limits.MAX_IMAGE_PIXELS or max(image.size) > limits.MAX_IMAGE_SIDE:
        raise PictureError(f"has {width} by {height} pixels. {TOO_LARGE}")
    if image.format in ("JPEG", "MPO") and data.count(JPEG_SCAN) > limits.MAX_JPEG_SCANS:
        raise PictureError(f"is a JPEG of more than {limits.MAX_JPEG_SCANS} scans.")
    return image


def decode(image: Opened) -> Opened:
    """Decode an opened picture to RGB, upright."""
    turn = None
    try:
        image.load()
        with contextlib.suppress(Exception):  # a viewer shows a picture whose EXIF is damaged
            turn = TURNS.get(image.getexif()[ExifTags.Base.Orientation])
        image = _as_rgb(image)
    except Exception as error:
        raise PictureError(f"is damaged or cut short: {error}") from error
    return image if turn is None else image.transpose(turn)


def cut(image: Opened, layout: PictureLayout, resample: int) -> list[bytes]:
    """Resize a decoded picture, and return each tile's bytes, row by row."""
    for height, width in layout.sizes:
        image = image.resize((width, height), resample)
    if not (side := layout.square):
        return [image.tobytes()]
    corners = [(x, y) for y in range(0, image.height, side) for x in range(0, image.width, side)]
    squares = [image.crop((x, y, x + side, y + side)).tobytes() for x, y in corners]
    return [*squares, image.resize((side, side), resample).tobytes()]


def _without_notes(png: bytes) -> bytes:
    """Drop a PNG's texts and colour profile. Pillow inflates each, and refuses a large one."""
    kept, start, has_exif = [PNG_START], len(PNG_START), False
    for _ in range(limits.MAX_PNG_CHUNKS):
        end = start + 12 + int.from_bytes(png[start : start + 4])
        kind = png[start + 4 : start + 8]
        is_exif = not has_exif and png.startswith(OLD_EXIF, start + 8)
        if is_exif or kind not in PNG_NOTES:
            kept.append(png[start:end])
        if kind == b"IEND" or end >= len(png):
            return b"".join(kept)
        start, has_exif = end, has_exif or is_exif
    raise PictureError(f"is a PNG of more than {limits.MAX_PNG_CHUNKS} chunks.")


def _as_rgb(image: Opened) -> Opened:
    if image.mode.startswith("I"):  # grey in 16 bits, which Pillow would clip to white
        values = np.asarray(image)
        is_clear = values == image.info.get("transparency", -1)
        image = Image.fromarray(np.where(is_clear, 255, values >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
