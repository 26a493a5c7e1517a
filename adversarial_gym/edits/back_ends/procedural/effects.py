"""What air, light and cameras do to a scene. Each effect works in linear light, as they do."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from PIL import Image

from adversarial_gym.edits.back_ends.procedural.canvas import Array, Canvas, luminance, mix, step

GAMMA = 2.2


@dataclass(frozen=True)
class Scene:
    """What is known of a photo."""

    mask: Array
    has_edges: bool
    """Whether the mask follows the subject's outline."""
    outdoors: bool
    painted: bool
    """Whether the subject is a thing that comes in any colour."""

    @cached_property
    def central(self) -> bool:
        """Whether the subject stays in a frame that is tilted, and so cropped."""
        top, left = (side // 8 for side in self.mask.shape)
        return bool(self.mask[top:-top, left:-left].sum() > 0.53 * self.mask.sum())

    @cached_property
    def foot(self) -> float:
        """How far down the subject reaches, from 0 to 1."""
        rows = np.cumsum(self.mask.sum(1) + 1e-6)
        return float(np.searchsorted(rows, 0.97 * rows[-1]) / len(rows))


Effect = Callable[[Array, Scene, Canvas, float], Array]
"""The last argument is an amount up to 1."""


def encode(light: Array) -> Array:
    """As bytes."""
    return (255 * light.clip(0, 1) ** (1 / GAMMA)).round().astype(np.uint8)


def decode(pixels: Array) -> Array:
    """The inverse of `encode`."""
    return (pixels.astype(np.float32) / 255) ** GAMMA


def _rgb(*values: float) -> Array:
    return np.array(values, np.float32)


def _daylight(light: Array) -> float:
    """Air only scatters the light that there is, so at night it is dark."""
    return float(np.clip(np.quantile(luminance(light), 0.88), 0.02, 0.6))


def _veil(light: Array, scene: Scene, canvas: Canvas, density: float, tint: Array) -> Array:
    """Koschmieder's law. The ground recedes upwards, and the subject is as near as its foot."""
    ground = 1.3 - 0.9 * canvas.down + canvas.blank()
    nearness = 0.6 * canvas.blur(scene.mask, 2 if scene.has_edges else 12)
    distance = ground + nearness * np.minimum(0, 1.3 - 0.9 * scene.foot - ground)
    airlight = _daylight(light) * tint
    overcast = mix(light, luminance(light)[..., None], min(0.4, density))
    softened = mix(overcast, canvas.blur(overcast, 1.2), min(0.6, density))
    return mix(
        softened, airlight, 1 - np.exp(-density * distance * (1 + 0.08 * canvas.noise(90, 2, 2)))
    )


def fog(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
    """Grey, and thicker with distance."""
    return _veil(light, scene, canvas, 1.0 * amount**1.3, _rgb(0.97, 1, 1.04))


def dust(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
    """It also reddens the light that reaches the scene."""
    lit = light * _rgb(1, 0.88, 0.66) ** amount
    return _veil(lit, scene, canvas, 0.7 * amount**1.3, _rgb(1.05, 0.84, 0.56))


def rain(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
    """Mostly a dull veil. A drop is in a pixel too briefly to make it white."""
    dull = _veil(light * (1 - 0.45 * amount), scene, canvas, 0.3 * amount, _rgb(0.9, 0.97, 1.05))
    streaks = canvas.blur(canvas.streaks(1400 * amount, 12, 1, canvas.rng.uniform(-0.2, 0.2)), 0.5)
    return mix(dull, 0.8 * _daylight(light) * _rgb(0.95, 1, 1.05), 0.12 * streaks)


def _tinted(*gains: float, exposure: float = 1.0, fading: float = 0.0) -> Effect:
    """One light falls on the subject and on its surroundings alike."""

    def relight(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
        faded = mix(light, luminance(light)[..., None], fading * amount)
        return faded * (exposure * _rgb(*gains)) ** amount

    return relight


lamplight = _tinted(1.3, 0.85, 0.32, exposure=0.6, fading=0.3)
twilight = _tinted(0.62, 0.9, 1.45, exposure=0.3, fading=0.45)
fluorescence = _tinted(0.85, 1.1, 0.75, fading=0.3)


def darkness(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
    """Fewer photons, so more noise."""
    return noise(light * 0.12**amount, scene, canvas, 0.25 * amount)


def overexposure(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
    """Highlights bloom, and roll off to white."""
    bright = light * 4.5**amount
    bright = bright + 0.1 * canvas.blur((bright - 1).clip(0), 3)
    return mix(bright, luminance(bright)[..., None], step(luminance(bright), 1, 1.2))


def glare(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
    """The sun, just above the frame, scatters in the lens."""
    distance = np.hypot(canvas.down + 0.15, canvas.across - canvas.rng.uniform())
    glow = amount * _daylight(light) * (0.1 + 2 * np.exp(-distance / 0.33))
    return light * (1 - 0.3 * amount) + glow[..., None] * _rgb(1, 0.87, 0.66)


def _convolve(light: Array, kernel: Array) -> Array:
    return cv2.filter2D(light, -1, kernel / kernel.sum(), borderType=cv2.BORDER_REFLECT)


def _offsets(radius: float) -> Array:
    reach = int(radius) + 1
    return np.mgrid[-reach : reach + 1, -reach : reach + 1].astype(np.float32)


def _disc(radius: float) -> Array:
    return (max(radius, 0.6) + 0.5 - np.hypot(*_offsets(radius))).clip(0, 1)


def _shaken(angle: float) -> Effect:
    def shake(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
        down, right = _offsets(half := (1 + 4.5 * amount) * canvas.unit)
        along = right * np.cos(angle) + down * np.sin(angle)
        across = down * np.cos(angle) - right * np.sin(angle)
        return _convolve(light, (half + 0.5 - abs(along)).clip(0, 1) * (1 - abs(across)).clip(0, 1))

    return shake


panning, shaking = _shaken(0.1), _shaken(1.1)


def defocus(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
    """Each point becomes the aperture's disc."""
    return _convolve(light, _disc((0.6 + 2.4 * amount) * canvas.unit))


def mist(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
    """Droplets on the lens spread part of the light far and wide."""
    spread = (canvas.blur(light, 4) + canvas.blur(light, 22)) / 2
    return mix(light, spread, 0.68 * amount * (1 + 0.12 * canvas.noise(110, 1)))


def _tilted(degrees: float) -> Effect:
    def tilt(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
        size, angle = (canvas.width, canvas.height), np.radians(abs(degrees) * amount)
        zoom = np.cos(angle) + np.sin(angle) * max(size) / min(size)  # no corner is left empty
        motion = cv2.getRotationMatrix2D(
            ((size[0] - 1) / 2, (size[1] - 1) / 2), degrees * amount, zoom
        )
        return cv2.warpAffine(
            light, motion, size, flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT
        )

    return tilt


tilt_left, tilt_right = _tilted(-18), _tilted(18)


def noise(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
    """Shot noise grows with the root of the light, and demosaicing smears its colours."""
    grain = canvas.rng.standard_normal((*light.shape[:2], 4), np.float32)
    grain = grain[..., :1] + 1.2 * canvas.blur(np.ascontiguousarray(grain[..., 1:]), 0.9)
    return light + 0.075 * amount * grain * np.sqrt(light.clip(0) + 0.004)


def compression(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
    """A small sensor's JPEG."""
    picture = Image.fromarray(encode(light))
    small = picture.resize([max(8, round(side / (1 + 0.7 * amount))) for side in picture.size])
    small.save(file := io.BytesIO(), "jpeg", quality=round(70 - 42 * amount))
    return decode(np.array(Image.open(file).resize(picture.size)))


def fading(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
    """At its full amount, black and white."""
    return mix(light, luminance(light)[..., None], amount**0.6)


def _behind(scene: Scene, canvas: Canvas) -> Array:
    """How far each pixel lies behind the subject. The ground that it stands on does not."""
    return (1 - scene.mask) * step(scene.foot - canvas.down, 0.15, 0.4)


def shallow_focus(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
    """The subject is left out of the blur, or it would glow."""
    outside, disc = (1.001 - scene.mask)[..., None], _disc((1 + 4 * amount) * canvas.unit)
    blurred = _convolve(light * outside, disc) / _convolve(outside, disc)[..., None]
    return mix(light, blurred, np.maximum(_behind(scene, canvas), 0.4 * outside[..., 0]))


def shade(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
    """As with a flash, whose light falls off behind the subject."""
    return light * (0.25**amount) ** canvas.blur(_behind(scene, canvas), 3)[..., None]


def backdrop(picture: Array) -> Effect:
    """Out of focus, lit half way like what it replaces, and fading into the ground."""

    def replace(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
        behind = _behind(scene, canvas)
        new = canvas.blur(
            cv2.resize(decode(picture), behind.shape[::-1], interpolation=cv2.INTER_CUBIC), 1.5
        )
        old = np.average(light.reshape(-1, 3), 0, behind.ravel() + 1e-6)
        ratio = (old + 0.01) / (new.mean((0, 1)) + 0.01)
        ground = shallow_focus(light, scene, canvas, 0.5) * ratio**-0.12
        return mix(ground, new * ratio**0.5, behind)

    return replace


def _on_subject(effect: Effect, share: float) -> Effect:
    def apply(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
        return mix(light, effect(light, scene, canvas, share * amount), scene.mask)

    return apply


def _dusted(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
    shading = canvas.blur(luminance(light), 2)[..., None] ** 0.7
    return mix(light, shading * _rgb(0.72, 0.6, 0.45), amount * (1 + 0.25 * canvas.noise(20, 4)))


def _darkened(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
    """Water darkens a surface, and leaves its highlights."""
    return light.clip(0) ** (1 + amount)


dusty, bleached, wet = (
    _on_subject(_dusted, 0.5),
    _on_subject(fading, 0.4),
    _on_subject(_darkened, 0.35),
)


def paint(hue: float) -> Effect:
    """Only what is painted already takes the new hue, at its own lightness and chroma."""

    def repaint(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
        lab = cv2.cvtColor(light.clip(0, 1).astype(np.float32), cv2.COLOR_LRGB2Lab)
        colours = lab[..., 1] + 1j * lab[..., 2]
        main = np.angle((colours * abs(colours) * scene.mask).sum())
        painted = step(abs(colours), 14, 14) * step(np.cos(np.angle(colours) - main), 0.7, 0.3)
        turned = 0.8 * colours * np.exp(1j * (np.radians(hue) - main))
        lab[..., 1], lab[..., 2] = turned.real, turned.imag
        return mix(light, cv2.cvtColor(lab, cv2.COLOR_Lab2LRGB), painted * scene.mask)

    return repaint
