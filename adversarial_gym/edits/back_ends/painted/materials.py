"""The subject's colour and surface. Its own shading stays, so its shape does."""

from collections.abc import Callable

import cv2
import numpy as np

from adversarial_gym.edits.back_ends.procedural.canvas import (
    Array,
    Canvas,
    colour,
    luminance,
    mix,
    step,
)

COLOURS = {
    "red": (190, 40, 38),
    "orange": (226, 122, 36),
    "yellow": (228, 196, 58),
    "green": (62, 138, 66),
    "olive": (108, 112, 62),
    "turquoise": (52, 172, 176),
    "blue": (48, 88, 186),
    "purple": (122, 68, 160),
    "pink": (230, 138, 170),
    "brown": (126, 84, 52),
    "white": (226, 226, 222),
    "charcoal": (58, 58, 62),
}
_PAINTS_OWN_LIGHTNESS = 0.55


def _waves(canvas: Canvas, relief: Array, count: float, angle: float) -> Array:
    """Lines that bend with the subject's shading, as if they lay on it."""
    along = np.cos(angle) * canvas.across + np.sin(angle) * canvas.down
    return np.sin(2 * np.pi * count * (along + 0.05 * relief))


def _wood(canvas: Canvas, relief: Array) -> Array:
    rings = _waves(canvas, relief + 0.5 * canvas.noise(22, 2, stretch=4), 30, 1.5)
    return 0.13 * rings + 0.08 * canvas.noise(1.5, 1, stretch=12)


def _marble(canvas: Canvas, relief: Array) -> Array:
    return 0.12 - 0.55 * np.exp(-7 * abs(canvas.noise(45, 5))) + 0.05 * canvas.noise(15)


def _weave(canvas: Canvas, relief: Array) -> Array:
    return 0.3 * _waves(canvas, relief, 38, 0.1) * _waves(canvas, relief, 38, 1.67)


def _tiles(canvas: Canvas, relief: Array) -> Array:
    joints = np.maximum(_waves(canvas, relief, 22, 0), _waves(canvas, relief, 22, np.pi / 2))
    return 0.08 * canvas.noise(9, 1) + 0.12 - 0.5 * step(joints, 0.85, 0.3)


def _camouflage(canvas: Canvas, relief: Array) -> Array:
    light, dark = (step(canvas.noise(13, 2, stretch=1.6), 0.4, 0.2) for _ in range(2))
    return 0.3 * light - 0.45 * dark


MATERIALS: dict[str, Callable[[Canvas, Array], Array]] = {  # how each lightens or darkens
    "matte": lambda canvas, relief: 0.01 * canvas.noise(1, 1),
    "metallic": lambda canvas, relief: 0.3 * np.sin(11 * relief) + 0.05 * canvas.noise(1, 1, 25),
    "wood-grain": _wood,
    "marbled": _marble,
    "woven": _weave,
    "tiled": _tiles,
    "camouflage": _camouflage,
    "striped": lambda canvas, relief: 0.28 * _waves(canvas, relief, 16, 0.8).clip(-0.5, 0.5) * 2,
    "corrugated": lambda canvas, relief: 0.25 * _waves(canvas, relief, 34, 0),
    "granite": lambda canvas, relief: 0.17 * canvas.noise(2.5, 2),
    "flaking": lambda canvas, relief: 0.1 - 0.5 * step(canvas.noise(12, 4), 0.6, 0.25),
    "spotted": lambda canvas, relief: 0.1 - 0.55 * step(canvas.noise(5, 1), 0.9, 0.4),
}


def change_material(
    image: Array, mask: Array, canvas: Canvas, amount: float, paint: str, material: str
) -> Array:
    """Give the subject one of `COLOURS` and one of `MATERIALS`."""
    lab = cv2.cvtColor(image, cv2.COLOR_RGB2Lab)
    target = cv2.cvtColor(colour(*COLOURS[paint])[None, None], cv2.COLOR_RGB2Lab)[0, 0]
    lightness = lab[..., 0] / 100
    mean = np.clip((lightness * mask).sum() / (mask.sum() + 1e-6), 0.05, 0.95)
    goal = mean + _PAINTS_OWN_LIGHTNESS * amount * (target[0] / 100 - mean)
    lightness = lightness.clip(0, 1) ** (np.log(goal) / np.log(mean))  # keeps black and white
    takes_paint = step(lightness, 0.16, 0.26) * step(1 - lightness, 0.06, 0.2)
    lab[..., 0] = 100 * lightness
    lab[..., 1:] = mix(lab[..., 1:], takes_paint[..., None] * target[1:], 0.35 + 0.65 * amount)
    texture = MATERIALS[material](canvas, canvas.blur(luminance(image), 2.5))
    painted = cv2.cvtColor(lab, cv2.COLOR_Lab2RGB) * (1 + amount * texture)[..., None]
    return mix(image, painted, mask)
