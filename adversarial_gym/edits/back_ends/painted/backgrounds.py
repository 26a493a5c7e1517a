"""What lies around the subject: another scene behind it, or its own in another state."""

from collections.abc import Callable

import numpy as np

from adversarial_gym.edits.back_ends.procedural.canvas import (
    Array,
    Canvas,
    colour,
    gradient,
    luminance,
    mix,
    step,
)

Stops = tuple[tuple[int, int, int], ...]
_BLUE_SKY: Stops = ((84, 138, 208), (200, 220, 238))
_PALE_SKY: Stops = ((168, 182, 200), (228, 232, 236))
_RED_SKY: Stops = ((72, 78, 132), (214, 128, 110), (255, 204, 120))


def _landscape(sky: Stops, far: tuple[int, int, int], hills: float, ground: Stops) -> Callable:
    def draw(canvas: Canvas) -> Array:
        horizon = canvas.rng.uniform(0.35, 0.55)
        clouds = 0.7 * step(canvas.noise(22, 4, stretch=3), 0.9, 1.8)
        scene = mix(gradient(canvas.down / horizon, sky), colour(*sky[-1]) * 1.08, clouds)
        for solidity in (0.45, 0.9):
            ridge = horizon - hills * (1.4 - solidity) * (1 + 0.45 * canvas.noise(70, 5)[:1])
            slope = colour(*far) * (1 + 0.1 * canvas.noise(9, 3))[..., None]
            scene = mix(scene, slope, solidity * step(canvas.down, ridge, 0.008))
        nearness = ((canvas.down - horizon) / (1 - horizon)).clip(0, 1)
        grain = (1 - nearness) * canvas.noise(2, 2, 8) + nearness * canvas.noise(8, 4, 2.5)
        land = gradient(0.5 + 0.2 * grain, ground) * (1.05 - 0.15 * nearness)[..., None]
        return mix(scene, land, step(canvas.down, horizon, 0.012))

    return draw


def _woods(leaves: Stops) -> Callable:
    def draw(canvas: Canvas) -> Array:
        canopy = gradient(0.62 - 0.25 * canvas.down + 0.2 * canvas.noise(22, 5), leaves)
        trunks = step(canvas.noise(200, 2, stretch=0.04), 1.1, 0.4) * step(
            canvas.noise(25), -0.6, 1
        )
        return mix(canopy, colour(50, 40, 32), 0.8 * trunks * step(-canvas.down, -0.75, 0.1))

    return draw


def _city_lights(canvas: Canvas) -> Array:
    scene = gradient(canvas.down + canvas.blank(), ((14, 18, 40), (52, 42, 58), (26, 24, 30)))
    for tint in ((255, 190, 100), (255, 235, 200), (110, 170, 255), (255, 90, 70)):
        discs = canvas.streaks(22, 0.1, 9, 0) * np.exp(-(((canvas.down - 0.45) / 0.3) ** 2))
        scene = scene + 0.55 * discs[..., None] * colour(*tint)
    return scene


def _brick_wall(canvas: Canvas) -> Array:
    rows = canvas.down * 17.99
    columns = canvas.across * 7 * canvas.width / canvas.height + 0.5 * (rows // 1 % 2)
    shades = canvas.rng.uniform(0.2, 0.8, 97)[(rows // 1 * 11 + columns // 1).astype(int) % 97]
    bricks = gradient(shades + 0.1 * canvas.noise(4), ((104, 52, 40), (186, 110, 80)))
    return mix(bricks, colour(176, 168, 156), (rows % 1 < 0.15) | (columns % 1 < 0.06))


def _backdrop(canvas: Canvas) -> Array:
    falloff = np.hypot(canvas.down - 0.45, canvas.across - 0.5) + 0.02 * canvas.noise(30)
    return gradient(falloff / 0.75, ((232, 232, 230), (140, 142, 148)))


SCENES: dict[str, Callable[[Canvas], Array]] = {
    "meadow": _landscape(_BLUE_SKY, (52, 84, 52), 0.06, ((58, 96, 36), (150, 176, 76))),
    "desert": _landscape(_BLUE_SKY, (186, 140, 96), 0.05, ((182, 136, 86), (236, 202, 150))),
    "snowfield": _landscape(_PALE_SKY, (130, 146, 170), 0.12, ((184, 198, 222), (252, 252, 255))),
    "sea": _landscape(
        _BLUE_SKY, (90, 120, 140), 0.0, ((20, 72, 116), (64, 132, 166), (190, 216, 228))
    ),
    "mountain valley": _landscape(_PALE_SKY, (84, 96, 112), 0.24, ((70, 82, 56), (140, 138, 104))),
    "lake at sunset": _landscape(_RED_SKY, (52, 42, 62), 0.07, ((44, 46, 82), (226, 146, 104))),
    "forest": _woods(((12, 26, 14), (58, 98, 42), (176, 200, 120))),
    "autumn wood": _woods(((44, 24, 12), (170, 86, 26), (242, 200, 96))),
    "city at night": _city_lights,
    "brick wall": _brick_wall,
    "studio backdrop": _backdrop,
}
FOCUS = {"sharp": 0.5, "softly focused": 1.4, "out-of-focus": 3.2}


def replace_background(image: Array, mask: Array, canvas: Canvas, focus: str, scene: str) -> Array:
    """Paint one of `SCENES` behind the subject."""
    behind = canvas.blur(SCENES[scene](canvas).astype(np.float32), FOCUS[focus])
    # The scene lends the subject some of its light, and takes its shadow.
    cast = (behind.mean((0, 1)) / 0.5) ** 0.15
    shadow = canvas.blur(canvas.warp(mask, canvas.blank(), canvas.blank() - 6), 5) * canvas.down
    return mix(behind * (1 - 0.5 * shadow)[..., None], image * cast, mask)


def _tinted(stops: Stops, patchiness: float) -> Callable:
    def draw(image: Array, mask: Array, canvas: Canvas, amount: float) -> Array:
        tones = gradient(luminance(image) + patchiness * canvas.noise(7, 3), stops)
        return mix(image, tones, 0.2 + 0.75 * amount)

    return draw


def _defocus(image: Array, mask: Array, canvas: Canvas, amount: float) -> Array:
    outside = (1.001 - mask)[..., None]  # or the subject would glow into its surroundings
    return canvas.blur(image * outside, 6 * amount) / canvas.blur(outside, 6 * amount)[..., None]


STATES: dict[str, Callable[[Array, Array, Canvas, float], Array]] = {
    "blurred": _defocus,
    "dark": lambda image, mask, canvas, amount: image * (1 - 0.85 * amount),
    "snowy": _tinted(((48, 54, 66), (214, 222, 236), (244, 246, 252), (252, 252, 255)), 0.04),
    "autumnal": _tinted(((24, 14, 8), (158, 76, 24), (224, 166, 72), (240, 236, 226)), 0.03),
    "overgrown": _tinted(((8, 18, 8), (58, 100, 38), (142, 174, 88), (226, 236, 228)), 0.07),
    "sandy": _tinted(((70, 48, 30), (186, 146, 96), (226, 198, 150), (244, 234, 214)), 0.02),
}


def change_surroundings(
    image: Array, mask: Array, canvas: Canvas, amount: float, state: str
) -> Array:
    """Put all but the subject in one of `STATES`."""
    return mix(STATES[state](image, mask, canvas, amount), image, mask)
