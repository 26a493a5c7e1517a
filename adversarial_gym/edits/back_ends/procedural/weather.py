"""What air and light do to a whole scene."""

import numpy as np

from adversarial_gym.edits.back_ends.procedural.backgrounds import behind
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


def _veil(light: Array, scene: Scene, canvas: Canvas, density: float, tint: Array) -> Array:
    """Koschmieder's law. The ground recedes upwards, and the subject is as near as its foot."""
    ground = 1.3 - 0.9 * canvas.down + canvas.blank()
    nearness = 0.6 * canvas.blur(scene.mask, 2 if scene.has_edges else 12)
    distance = ground + nearness * np.minimum(0, 1.3 - 0.9 * scene.foot - ground)
    airlight = daylight(light) * tint
    overcast = mix(light, luminance(light)[..., None], min(0.4, density))
    softened = mix(overcast, canvas.blur(overcast, 1.2), min(0.6, density))
    return mix(
        softened, airlight, 1 - np.exp(-density * distance * (1 + 0.08 * canvas.noise(90, 2, 2)))
    )


def fog(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
    """Grey, and thicker with distance."""
    return _veil(light, scene, canvas, 1.0 * amount**1.3, rgb(0.97, 1, 1.04))


def dust(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
    """It also reddens the light that reaches the scene."""
    lit = light * rgb(1, 0.88, 0.66) ** amount
    return _veil(lit, scene, canvas, 0.7 * amount**1.3, rgb(1.05, 0.84, 0.56))


def rain(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
    """Mostly a dull veil. A drop is in a pixel too briefly to make it white."""
    dull = _veil(light * (1 - 0.45 * amount), scene, canvas, 0.3 * amount, rgb(0.9, 0.97, 1.05))
    streaks = canvas.blur(canvas.streaks(1400 * amount, 12, 1, canvas.rng.uniform(-0.2, 0.2)), 0.5)
    return mix(dull, 0.8 * daylight(light) * rgb(0.95, 1, 1.05), 0.12 * streaks)


def snowfall(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
    """Many far flakes and a few near ones, under a dull sky."""
    dull = _veil(light, scene, canvas, 0.25 * amount, rgb(0.95, 1, 1.06))
    slant = canvas.rng.uniform(-0.5, 0.5)
    for count, length, size, share in ((2600, 1.5, 1, 0.22), (260, 3, 2, 0.3), (22, 5, 3, 0.3)):
        flakes = canvas.blur(canvas.streaks(count * amount, length, size, slant), 0.45 * size)
        dull = mix(dull, 1.3 * daylight(light) * rgb(0.97, 1, 1.03), share * flakes)
    return dull


def sleet(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
    """Fine and fast, in clear air."""
    streaks = canvas.streaks(5000 * amount, 5, 1, 0.45) * (1 + 0.3 * canvas.noise(60, 2))
    cold = mix(light, luminance(light)[..., None], 0.3 * amount)
    return mix(cold, 1.1 * daylight(light) * rgb(0.97, 1, 1.04), 0.16 * canvas.blur(streaks, 0.4))


def smoke(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
    """It drifts in wisps."""
    wisps = canvas.warp(canvas.noise(70, 5, 1.5), 7 * canvas.noise(40), 7 * canvas.noise(40))
    density = 0.3 * amount**1.4 * np.exp(0.9 * wisps.clip(max=1.6))
    return mix(light, daylight(light) * rgb(0.9, 0.93, 1), 1 - np.exp(-density))


def hoarfrost(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
    """Rime grows on twigs, blades and ledges, which are the photo's fine bright ridges."""
    grey = luminance(light) ** 0.45
    ridges = step(grey - canvas.blur(grey, 2), 0.04, 0.1)
    cold = mix(light, luminance(light)[..., None] * rgb(0.95, 1, 1.1), 0.6 * amount)
    cover = amount * (0.4 * ridges + 0.25 * scene.leaves) * (1 + 0.3 * canvas.noise(3, 2))
    return mix(cold, 1.2 * daylight(light) * rgb(0.93, 1, 1.08), cover * step(grey, 0.2, 0.3))


def _cast(light: Array, scene: Scene, canvas: Canvas, lit: Array, amount: float) -> Array:
    """Warm sun and blue shade. A shadow bends over what it falls on, and ends outdoors."""
    relief = 14 * canvas.blur(luminance(light) ** 0.45, 2) + 9 * scene.mask * scene.has_edges
    gains = mix(rgb(0.2, 0.23, 0.3), rgb(1.75, 1.6, 1.35), canvas.warp(lit, relief, relief))
    return mix(light, light * gains**amount, 1 - behind(scene, canvas) * scene.outdoors)


def dappled(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
    """Sun through leaves."""
    gaps = canvas.noise(9, 2, 1.6) + 0.8 * canvas.noise(50, 1)
    return _cast(light, scene, canvas, step(gaps, 0.2, 1.8), amount)


def shimmer(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
    """Hot air bends light a little, this way and that."""
    down, across = (0.6 * amount * canvas.noise(5, 1, 1.6) for _ in range(2))
    return canvas.warp(light, down, across)


def sunset(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
    """What is bright faces the low sun and turns orange. The rest has only the sky."""
    grey = canvas.blur(luminance(light), 1)
    lit = step(np.log((grey + 0.01) / (np.median(grey) + 0.01)) + 0.5 - canvas.across, 0, 2.5)
    return light * mix(rgb(0.36, 0.3, 0.45), rgb(1.4, 0.66, 0.26), lit) ** amount


def _tinted(*gains: float, exposure: float = 1.0, fading: float = 0.0) -> Effect:
    """One light falls on the subject and on its surroundings alike."""

    def relight(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
        faded = mix(light, luminance(light)[..., None], fading * amount)
        return faded * (exposure * rgb(*gains)) ** amount

    return relight


lamplight = _tinted(1.3, 0.85, 0.32, exposure=0.6, fading=0.3)
twilight = _tinted(0.62, 0.9, 1.45, exposure=0.3, fading=0.45)
fluorescence = _tinted(0.85, 1.1, 0.75, fading=0.3)
