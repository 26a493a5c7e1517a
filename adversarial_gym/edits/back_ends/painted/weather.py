"""Weather and light. Each effect takes an image, its subject's mask, a canvas and an amount."""

import numpy as np

from adversarial_gym.edits.back_ends.procedural.canvas import (
    Array,
    Canvas,
    colour,
    luminance,
    mix,
    step,
)

_WHITE = colour(245, 247, 252)


def _veil(image: Array, mask: Array, canvas: Canvas, density: Array | float, tint: Array) -> Array:
    """What is high in the frame, and not the subject, is taken to be far away."""
    distance = (1.15 - 0.6 * canvas.down) * (1 - 0.35 * canvas.blur(mask, 6))
    return mix(image, tint, 1 - np.exp(-density * distance))


def _fog(image: Array, mask: Array, canvas: Canvas, amount: float) -> Array:
    density = 1.9 * amount * (1 + 0.2 * canvas.noise(60, stretch=2.5))
    softened = mix(image, canvas.blur(image, 1.5), 0.6 * amount)
    return _veil(softened, mask, canvas, density, colour(208, 213, 219))


def _smoke(image: Array, mask: Array, canvas: Canvas, amount: float) -> Array:
    billows = canvas.warp(canvas.noise(55, 5), 9 * canvas.noise(30), 9 * canvas.noise(30))
    return _veil(image, mask, canvas, 2 * amount * step(billows, 0.2, 2.6), colour(178, 176, 176))


def _dust(image: Array, mask: Array, canvas: Canvas, amount: float) -> Array:
    density = 1.4 * amount * (1 + 0.3 * canvas.noise(25, 4, stretch=4))
    hazy = _veil(image, mask, canvas, density, colour(200, 162, 112))
    return mix(hazy, colour(150, 115, 75), 0.55 * canvas.streaks(1500 * amount, 3, 1, 1.4))


def _rain(image: Array, mask: Array, canvas: Canvas, amount: float) -> Array:
    slant = canvas.rng.uniform(-0.4, 0.4)
    wet = _veil(
        0.9 * canvas.blur(image, 0.6 * amount), mask, canvas, 0.5 * amount, colour(150, 158, 168)
    )
    far = canvas.streaks(1100 * amount, 10, 1, slant)
    near = canvas.blur(canvas.streaks(120 * amount, 32, 1, slant), 0.6)
    return mix(wet, _WHITE, (0.2 + 0.2 * amount) * far + 0.5 * near)


def _snow(image: Array, mask: Array, canvas: Canvas, amount: float) -> Array:
    slant = canvas.rng.uniform(-0.7, 0.7)
    cold = _veil(image, mask, canvas, 0.6 * amount, colour(215, 221, 232))
    for count, size, softness in ((1000, 1, 0.4), (230, 2, 0.7), (28, 4, 1.6)):
        flakes = canvas.streaks(count * amount, 1.2 * size, size, slant)
        cold = mix(cold, _WHITE, 0.9 * canvas.blur(flakes, softness))
    return cold


def _hail(image: Array, mask: Array, canvas: Canvas, amount: float) -> Array:
    stones = canvas.streaks(900 * amount, 0.5, 1, 0) + canvas.streaks(260 * amount, 5, 1, 0.2)
    return mix(
        _veil(0.85 * image, mask, canvas, 0.3 * amount, colour(140, 150, 160)), _WHITE, stones
    )


def _raindrops(image: Array, mask: Array, canvas: Canvas, amount: float) -> Array:
    """Each drop is a small lens, which bends what lies behind it and catches the light."""
    drops = np.maximum(canvas.streaks(70 * amount, 2, 8, 0), canvas.streaks(260 * amount, 1, 3, 0))
    below, right = np.gradient(canvas.blur(step(drops, 0.2, 0.3), 1.3), 1 / canvas.unit)
    bent = canvas.warp(canvas.blur(image, 0.8 * amount), 22 * right, 22 * below)
    return mix(bent * (1 - 0.9 * below.clip(0))[..., None], _WHITE, -1.2 * below)


def _frost(image: Array, mask: Array, canvas: Canvas, amount: float) -> Array:
    rim = np.hypot(canvas.down - 0.5, canvas.across - 0.5)
    cover = step(rim + 0.07 * canvas.noise(30, 4), 0.72 - 0.38 * amount, 0.4)
    needles = sum(canvas.streaks(600, 5, 1, slant) for slant in (0.3, 1.35, 2.4))
    scattered = canvas.warp(image, 2 * cover * canvas.noise(2, 1), 2 * cover * canvas.noise(2, 1))
    return mix(scattered, colour(226, 237, 248), cover * (0.4 + 0.45 * needles))


def _shade(image: Array, mask: Array, canvas: Canvas, amount: float) -> Array:
    leaves = canvas.blur(step(canvas.noise(16, 3, stretch=1.4), 0, 0.5), 1)
    return image * mix(1 + amount * colour(75, 62, 30), 1 - amount * colour(170, 165, 145), leaves)


def _glare(image: Array, mask: Array, canvas: Canvas, amount: float) -> Array:
    below, right = canvas.down - canvas.rng.uniform(0, 0.2), canvas.across - canvas.rng.uniform()
    angle = np.arctan2(below, right)
    rays = sum(np.sin(n * angle + canvas.rng.uniform(0, 7)) for n in (7, 13, 29))
    glow = np.exp(-np.hypot(below, right) / (0.25 + 0.45 * amount)) * (1 + 0.07 * rays)
    return mix(image, colour(255, 243, 214), (0.7 + 0.6 * amount) * glow)


def _heat(image: Array, mask: Array, canvas: Canvas, amount: float) -> Array:
    ripples = (1.2 * amount * canvas.noise(4, 2, stretch=2) for _ in range(2))
    return _veil(canvas.warp(image, *ripples), mask, canvas, 0.25 * amount, colour(235, 222, 196))


WEATHERS = {
    "fog": _fog,
    "smoke": _smoke,
    "windblown dust": _dust,
    "rain": _rain,
    "snow": _snow,
    "hail": _hail,
    "raindrops on the lens": _raindrops,
    "frost on the lens": _frost,
    "dappled shade": _shade,
    "sun glare": _glare,
    "heat shimmer": _heat,
}
LIGHTS = {  # the tint at the top and at the bottom, the gamma and the saturation
    "in the same light": ((255, 255, 255), (255, 255, 255), 1.0, 1.0),
    "at sunset": ((290, 215, 150), (225, 165, 135), 1.1, 0.9),
    "at dusk": ((175, 170, 235), (130, 135, 185), 1.15, 0.7),
    "by moonlight": ((105, 130, 185), (70, 88, 130), 1.25, 0.35),
    "under an overcast sky": ((228, 232, 238), (205, 210, 216), 0.85, 0.5),
    "under street lamps": ((250, 170, 80), (170, 110, 55), 1.35, 0.45),
    "in harsh sunlight": ((350, 342, 320), (325, 315, 295), 1.3, 1.15),
}


def change_weather(
    image: Array, mask: Array, canvas: Canvas, amount: float, weather: str, light: str
) -> Array:
    """One of `WEATHERS`, under one of `LIGHTS`."""
    top, bottom, gamma, saturation = LIGHTS[light]
    image = WEATHERS[weather](image, mask, canvas, amount).clip(0, 1)
    grey = luminance(image)[..., None]
    graded = (grey + saturation * (image - grey)).clip(0, 1) ** gamma
    return graded * mix(colour(*top), colour(*bottom), canvas.down)
