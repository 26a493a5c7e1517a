"""Brushes that the procedural effects share. Images are float32 RGB `(H, W, 3)` in [0, 1]."""

import cv2
import numpy as np

Array = np.ndarray
_REFERENCE_SIDE = 224
_GAMMA = 2.2


class Canvas:
    """Lengths are in pixels of a 224 x 224 photo, so an effect looks alike at any size."""

    def __init__(self, height: int, width: int, seed: int) -> None:
        self.height, self.width, self.rng = height, width, np.random.default_rng(seed)
        self.unit = (height * width) ** 0.5 / _REFERENCE_SIDE
        self.down = np.linspace(0, 1, height, dtype=np.float32)[:, None]
        self.across = np.linspace(0, 1, width, dtype=np.float32)[None]

    def noise(self, size: float, octaves: int = 3, stretch: float = 1.0) -> Array:
        """Clouds with a deviation of 1, up to `size` tall and `stretch` times as wide."""
        total = self.blank()
        for octave in range(octaves):
            cell = max(1.0, size * self.unit / 2**octave)
            grid = (int(self.height / cell) + 2, int(self.width / cell / stretch) + 2)
            coarse = self.rng.standard_normal(grid, np.float32)
            total += 0.6**octave * cv2.resize(
                coarse, total.shape[::-1], interpolation=cv2.INTER_CUBIC
            )
        return (total - total.mean()) / (total.std() + 1e-6)

    def blank(self) -> Array:
        """One channel of zeros."""
        return np.zeros((self.height, self.width), np.float32)

    def blur(self, image: Array, radius: float) -> Array:
        """Gaussian, with `radius` as its deviation."""
        return cv2.GaussianBlur(image, (0, 0), max(0.01, radius * self.unit))

    def warp(self, image: Array, down: Array, across: Array) -> Array:
        """Each pixel is fetched from so far away."""
        rows, columns = np.indices((self.height, self.width), np.float32)
        places = (columns + across * self.unit, rows + down * self.unit)
        x, y = (each.astype(np.float32) for each in places)
        return cv2.remap(image, x, y, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)

    def streaks(self, count: float, length: float, thickness: float, slant: float) -> Array:
        """Scattered strokes of varied brightness. With no length, they are dots."""
        layer, sharpness = np.zeros((self.height, self.width), np.uint8), 4
        step = np.array([np.sin(slant), np.cos(slant)]) * length * self.unit
        starts = self.rng.uniform(-0.05, 1.05, (int(count), 2)) * (self.width, self.height)
        ends = starts + step * self.rng.uniform(0.5, 1.3, (int(count), 1))
        strokes = (np.stack([starts, ends], 1) * 2**sharpness).astype(np.int32)
        width = max(1, round(thickness * self.unit))
        for shade, group in zip((110, 180, 255), np.array_split(strokes, 3), strict=True):
            cv2.polylines(layer, list(group), False, shade, width, cv2.LINE_AA, sharpness)
        return layer.astype(np.float32) / 255


def mix(under: Array, over: Array, share: Array | float) -> Array:
    """Blend by a share for each pixel, clipped to [0, 1]."""
    weight = np.clip(share, 0, 1).astype(np.float32)
    return under + (over - under) * weight[..., None]


def step(values: Array, edge: float, softness: float) -> Array:
    """A ramp from 0 to 1, `softness` wide and centred on `edge`."""
    return np.clip((values - edge) / softness + 0.5, 0, 1)


def luminance(image: Array) -> Array:
    """`(H, W)`, with the weights of Rec. 601."""
    return image @ (rgb(76, 150, 29) / 255)


def encode(light: Array) -> Array:
    """As bytes."""
    return (255 * light.clip(0, 1) ** (1 / _GAMMA)).round().astype(np.uint8)


def decode(pixels: Array) -> Array:
    """The inverse of `encode`."""
    return (pixels.astype(np.float32) / 255) ** _GAMMA


def rgb(*values: float) -> Array:
    """Gains, or a colour in linear light."""
    return np.array(values, np.float32)


def daylight(light: Array) -> float:
    """Air only scatters the light that there is, so at night it is dark."""
    return float(np.clip(np.quantile(luminance(light), 0.88), 0.02, 0.6))
