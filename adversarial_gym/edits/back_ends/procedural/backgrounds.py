"""Changes to what surrounds the subject, which stays as it is."""

import cv2
import numpy as np

from adversarial_gym.edits.back_ends.procedural.canvas import (
    Array,
    Canvas,
    daylight,
    decode,
    luminance,
    mix,
    rgb,
    step,
)
from adversarial_gym.edits.back_ends.procedural.scene import Effect, Scene


def behind(scene: Scene, canvas: Canvas) -> Array:
    """How far each pixel lies behind the subject. The ground that it stands on does not."""
    return (1 - scene.mask) * step(scene.foot - canvas.down, 0.15, 0.4)


def shade(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
    """As with a flash, whose light falls off behind the subject."""
    return light * (0.25**amount) ** canvas.blur(behind(scene, canvas), 3)[..., None]


def backdrop(picture: Array) -> Effect:
    """Another place, in focus and in the subject's light. The ground stays under the subject."""

    def replace(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
        horizon = scene.foot - 0.12 if scene.foot < 0.93 else 1.1
        far = step(horizon - canvas.down + 0.008 * canvas.noise(20), 0, 0.06)
        new = _relit(_spread(decode(picture), canvas, min(1, horizon + 0.05)), scene)
        # The outline's own pixels hold some of the old background, so they go too.
        return mix(light, new, far * (1 - step(scene.mask, 0.7, 0.6)))

    return replace


def _spread(picture: Array, canvas: Canvas, share: float) -> Array:
    """Over that share of the frame's height. It is mirrored sideways, as enlarging would blur."""
    height = max(1, round(share * canvas.height))
    width = max(1, round(picture.shape[1] * height / picture.shape[0]))
    scaled = cv2.resize(picture, (width, height), interpolation=cv2.INTER_CUBIC).clip(0)
    missing = (0, canvas.height - height), (0, max(0, canvas.width - width)), (0, 0)
    return np.pad(scaled, missing, "symmetric")[:, : canvas.width]


def _relit(picture: Array, scene: Scene) -> Array:
    """Its exposure, its white and its black move towards the subject's."""
    subject, place = scene.light[scene.mask >= scene.mask.mean()], picture.reshape(-1, 3)
    (black, white), (_, own_white) = (np.quantile(x, (0.02, 0.97), 0) for x in (subject, place))
    gains = (white + 0.02) / (own_white + 0.02)
    cast = (gains / gains.mean()).clip(0.7, 1.4)
    return picture * min(gains.mean(), 2) ** 0.6 * cast**0.6 + black


def _sky(clear: Array, cloud: Array, cover: float) -> Effect:
    def replace(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
        # Clouds flatten towards the horizon.
        clouds = canvas.warp(canvas.noise(45, 6, 2), 150 * canvas.down**2, 5 * canvas.noise(25))
        relief = 1 + 0.6 * (canvas.blur(clouds, 2) - np.roll(canvas.blur(clouds, 2), 3, 0))
        shaded = cloud * (relief.clip(0.6, 1.4) * np.exp(-0.2 * clouds))[..., None]
        new = mix(clear * (1 + 1.5 * canvas.down[..., None]), shaded, step(clouds, -cover, 1.8))
        old = np.average(light.reshape(-1, 3), 0, scene.sky.ravel() + 1e-6)
        return mix(light, new * luminance(old) ** 0.5, amount**0.5 * scene.sky)

    return replace


storm_clouds = _sky(rgb(0.36, 0.38, 0.42), rgb(0.15, 0.17, 0.21), 0.4)
white_clouds = _sky(rgb(0.16, 0.32, 0.7), rgb(0.85, 0.87, 0.92), -0.2)
evening_clouds = _sky(rgb(0.75, 0.46, 0.26), rgb(0.3, 0.2, 0.24), 0)


def _season(colour: Array, other: Array) -> Effect:
    def turn(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
        turned = luminance(light)[..., None] * mix(colour, other, step(canvas.noise(30), 0, 3))
        return mix(light, turned, amount**0.5 * scene.leaves)

    return turn


autumn = _season(rgb(2.1, 0.65, 0.15), rgb(1.7, 1.05, 0.15))
drought = _season(rgb(1.7, 1.25, 0.65), rgb(1.3, 1, 0.65))


def snowy_ground(light: Array, scene: Scene, canvas: Canvas, amount: float) -> Array:
    """It settles first on what is bright, and keeps the ground's shadows."""
    grey = luminance(light) + 0.005
    low = step(canvas.down, max(0.55, scene.foot - 0.25), 0.2) * (1 - scene.sky)
    drifts = step(canvas.noise(9, 4, 4) + np.log(grey / canvas.blur(grey, 4)), 1 - 3 * amount, 2)
    shading = (grey / np.quantile(grey, 0.7)).clip(max=1.3) ** 0.45
    snow = daylight(light) * rgb(1.3, 1.37, 1.5) * shading[..., None]
    return mix(light, snow, low * drifts * (1 - step(scene.mask, 0.3, 0.6)))
