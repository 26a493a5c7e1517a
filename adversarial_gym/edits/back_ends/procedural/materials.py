"""Changes to the subject's colour and surface. Each keeps its shading, and so its shape."""

from collections.abc import Callable

import cv2
import numpy as np

from adversarial_gym.edits.back_ends.procedural.camera import fading
from adversarial_gym.edits.back_ends.procedural.canvas import (
    Array,
    Canvas,
    daylight,
    luminance,
    mix,
    rgb,
    step,
)
from adversarial_gym.edits.back_ends.procedural.scene import Effect, Scene


def _on_subject(effect: Effect, share: float) -> Effect:
    def apply(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
        return mix(light, effect(light, scene, canvas, share * amount), scene.mask)

    return apply


def _dusted(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
    shading = canvas.blur(luminance(light), 2)[..., None] ** 0.7
    return mix(light, shading * rgb(0.72, 0.6, 0.45), amount * (1 + 0.25 * canvas.noise(20, 4)))


def _darkened(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
    """Water darkens a surface, and leaves its highlights."""
    return light.clip(0) ** (1 + amount)


dusty = _on_subject(_dusted, 0.5)
bleached = _on_subject(fading, 0.4)
wet = _on_subject(_darkened, 0.35)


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


def dye(*gains: float) -> Effect:
    """Any subject takes it, a grey one too. Highlights keep the light's colour."""

    def apply(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
        grey = luminance(light)
        body = scene.body * (1 - 0.7 * step(grey, 0.8, 0.4))
        return mix(light, grey[..., None] * rgb(*gains), amount * body)

    return apply


def _coat(light: Array, scene: Scene, colour: Array, cover: Array | float) -> Array:
    """A layer that is lit as the surface under it was."""
    grey = luminance(light)
    shading = grey / (np.average(grey, weights=scene.body + 1e-6) + 1e-4)
    coated = daylight(light) * colour * shading.clip(max=2.5)[..., None] ** 0.6
    return mix(light, coated, cover * scene.body)


def _patches(colour: Array, other: Array, size: float, stretch: float, sinking: float) -> Effect:
    """They spread with the amount, from the edges of parts and, if `sinking`, from below."""

    def apply(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
        grey = luminance(light) ** 0.45
        seams = step(canvas.blur(abs(grey - canvas.blur(grey, 2)), 1.5), 0.04, 0.08)
        growth = canvas.noise(size, 5, stretch) + 0.4 * canvas.noise(2.5, 1) + 0.5 * seams
        growth = growth + sinking * (canvas.down - scene.foot + 0.3)
        mottled = mix(colour, other, step(canvas.noise(5, 3), 0, 3))
        return _coat(light, scene, mottled, 0.85 * step(growth, 1.85 - 1.85 * amount, 1.4))

    return apply


rusty = _patches(rgb(0.4, 0.15, 0.05), rgb(0.13, 0.055, 0.03), 22, 0.6, 0.5)
muddy = _patches(rgb(0.42, 0.3, 0.18), rgb(0.22, 0.15, 0.09), 9, 1.5, 4)


def stained(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
    """Dirty water has run down it."""
    runs = step(canvas.noise(60, 3, 0.08) + 0.7 * canvas.noise(30), 0.6, 2.5)
    return mix(light, light * rgb(0.2, 0.16, 0.11), amount * runs * scene.body)


def dented(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
    """Each dent bends what it reflects, and has a lit side and a dark one."""
    depth = canvas.blur(abs(canvas.noise(16, 2)), 0.8)
    down, across = (amount * canvas.unit * slope for slope in np.gradient(depth))
    bent = canvas.warp(light, 9 * down, 9 * across).clip(0) * np.exp(2.5 * down)[..., None]
    return mix(light, bent, step(canvas.blur(scene.body, 2), 0.7, 0.5))


def _grained(pattern: Callable[[Canvas], Array]) -> Effect:
    """A fine relief, which only lightens and darkens. It bends with the surface."""

    def apply(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
        relief = 10 * canvas.blur(luminance(light) ** 0.45, 3)
        bent = canvas.warp(pattern(canvas), relief, relief)
        return light * np.exp(amount * bent * scene.body)[..., None]

    return apply


def _droplets(canvas: Canvas) -> Array:
    drops = canvas.blur(canvas.streaks(900, 0.6, 2, 0), 0.6)
    return 2.5 * (np.roll(drops, max(1, round(1.4 * canvas.unit)), 0) - drops)


beaded = _grained(_droplets)
rough = _grained(lambda canvas: 0.3 * canvas.noise(2, 1))
