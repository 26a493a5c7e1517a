"""A photo file, as people have them, to RGB bytes."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from adversarial_gym.runtime.errors import UsageError

MAX_PIXELS = 300_000_000
_NEED_PLUGINS = (".heic", ".heif", ".jxl", ".cr2", ".cr3", ".nef", ".arw", ".dng")
_NOT_PHOTOS = ("BUFR", "EPS", "GRIB", "HDF5", "ICO", "ICNS", "MPEG", "WMF")


class UnreadablePhotoError(UsageError):
    """A file that is missing, damaged, too large or not an image."""


def looks_like_photo(file: Path) -> bool:
    """Formats that Pillow lacks count too, so that they are reported and not passed over."""
    kind = Image.registered_extensions().get(file.suffix.lower())
    return (kind in Image.OPEN and kind not in _NOT_PHOTOS) or file.suffix.lower() in _NEED_PLUGINS


def read_photo(file: Path, size: int, mode: str = "RGB") -> np.ndarray:
    """Upright, on white where transparent, scaled by its shorter side and cropped to a square."""
    try:
        with _pixel_limit(), Image.open(file) as opened:
            opened.draft(None, (4 * size, 4 * size))
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I") or image.mode == "F":
                image = _to_eight_bits(image)
            if image.has_transparency_data and mode == "RGB":
                white = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(white, image.convert("RGBA"))
            return np.array(ImageOps.fit(image.convert(mode), (size, size)))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UnreadablePhotoError(f"Cannot read {file}: {error}") from error


def read_with_alpha(file: Path, size: int) -> np.ndarray:
    """Likewise, but it stays transparent."""
    return read_photo(file, size, "RGBA")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips, which turns a 16-bit photo white."""
    values = np.asarray(image, np.float32)
    peak = float(values.max())
    white = 1 if image.mode == "F" and peak <= 1 else 255 if peak <= 255 else max(65535, peak)
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))


@contextmanager
def _pixel_limit() -> Iterator[None]:
    """Pillow's own is below a 200-megapixel phone's. It refuses at twice what it is given."""
    before, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = before
