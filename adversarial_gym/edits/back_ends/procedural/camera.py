"""What a camera does to a scene: its exposure, its framing, its lens and its sensor."""

import io

import cv2
import numpy as np
from PIL import Image

from adversarial_gym.edits.back_ends.procedural.backgrounds import behind
from adversarial_gym.edits.back_ends.procedural.canvas import (
    Array,
    Canvas,
    daylight,
    decode,
    encode,
    luminance,
    mix,
    rgb,
    step,
)
from adversarial_gym.edits.back_ends.procedural.scene import Effect, Scene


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
    glow = amount * daylight(light) * (0.1 + 2 * np.exp(-distance / 0.33))
    return light * (1 - 0.3 * amount) + glow[..., None] * rgb(1, 0.87, 0.66)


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


def shallow_focus(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
    """The subject is left out of the blur, or it would glow."""
    outside, disc = (1.001 - scene.mask)[..., None], _disc((1 + 4 * amount) * canvas.unit)
    blurred = _convolve(light * outside, disc) / _convolve(outside, disc)[..., None]
    return mix(light, blurred, np.maximum(behind(scene, canvas), 0.4 * outside[..., 0]))


def blurred_backdrop(picture: Array) -> Effect:
    """Out of focus, lit half way like what it replaces, and fading into the ground."""

    def replace(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
        far = behind(scene, canvas)
        new = canvas.blur(
            cv2.resize(decode(picture), far.shape[::-1], interpolation=cv2.INTER_CUBIC), 1.5
        )
        old = np.average(light.reshape(-1, 3), 0, far.ravel() + 1e-6)
        ratio = (old + 0.01) / (new.mean((0, 1)) + 0.01)
        ground = shallow_focus(light, scene, canvas, 0.5) * ratio**-0.12
        return mix(ground, new * ratio**0.5, far)

    return replace
