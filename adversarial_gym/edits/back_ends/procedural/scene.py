"""What is known of a photo, which decides the changes that could look real in it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from scipy.ndimage import label
from scipy.spatial.distance import cdist

from adversarial_gym.edits.back_ends.procedural.canvas import Array, Canvas, luminance, rgb, step

SORTS = ("a vehicle", "an object", "an animal", "food", "a plant", "a person", "a place")
_LEAST_SOLIDITY = 0.8  # a mask in scattered pieces would be pasted as scraps
_ALIKE = 12  # the distance in CIELAB within which colours are of one paint
_LEAST_SHARE = 0.05  # of the photo, for a sky or for leaves to be worth changing


@dataclass(frozen=True)
class Scene:
    light: Array
    """The unedited photo, in linear light."""
    mask: Array
    has_edges: bool
    """Whether the mask follows the subject's outline."""
    outdoors: bool
    sort: str
    """Of its subject: one of `SORTS`."""

    @property
    def indoors(self) -> bool:
        """A close-up counts too."""
        return not self.outdoors

    @property
    def made(self) -> bool:
        """Whether the subject is a made thing, which comes in any colour and finish."""
        return self.has_edges and self.sort in ("a vehicle", "an object")

    @property
    def weathers(self) -> bool:
        """Whether the subject could have stood outside for years."""
        return self.sort in ("a vehicle", "an object", "a place")

    @property
    def exposed(self) -> bool:
        """Whether things could have settled on the subject. On a whole scene they look painted."""
        return self.outdoors and self.near

    @property
    def near(self) -> bool:
        """Whether the subject is near enough for one tree or one blind to shade it."""
        return self.has_edges and self.sort != "a place"

    @cached_property
    def movable(self) -> bool:
        """Whether the subject is one piece, which could stand somewhere else."""
        if not self.near:
            return False
        inside = (self.mask > 0.5).astype(np.uint8)
        outline = cv2.convexHull(cv2.findNonZero(inside))
        return bool(inside.sum() > _LEAST_SOLIDITY * cv2.contourArea(outline))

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

    @cached_property
    def body(self) -> Array:
        """The parts of the subject in its main colour, from 0 to 1: not its glass or its gaps."""
        lab = cv2.cvtColor(self.light, cv2.COLOR_LRGB2Lab) * rgb(0.45, 1, 1)  # shade counts less
        weights = self.mask * step(luminance(self.light), 0.02, 0.03) * (1 - self.sky) + 1e-9
        stride = max(1, min(self.mask.shape) // 28)
        colours = lab[::stride, ::stride].reshape(-1, 3)
        alike = cdist(colours, colours) < _ALIKE
        main = colours[(alike @ weights[::stride, ::stride].ravel()).argmax()]
        near = step(-np.linalg.norm(lab - main, axis=2), -1.6 * _ALIKE, _ALIKE)
        return cv2.medianBlur(near.astype(np.float32), 3) * self.mask * (1 - self.sky)

    @cached_property
    def sky(self) -> Array:
        """What is smooth, bright or blue, and joined to the top of the frame, from 0 to 1."""
        if not self.outdoors:
            return np.zeros_like(self.mask)
        canvas, levels = Canvas(len(self.mask), self.mask.shape[1], 0), self.light**0.45
        grey = luminance(levels)
        smooth = canvas.blur(abs(grey - canvas.blur(grey, 1)), 1) < 0.012
        pale = (grey > 0.45) & (levels[..., 2] > levels[..., :2].max(2) - 0.07)
        pieces = label(smooth & pale & (self.mask < 0.9))[0]
        open_air = np.isin(pieces, pieces[0][pieces[0] > 0]).astype(np.float32)
        # It goes on between twigs and roofs, wherever its colour does.
        near = canvas.blur(open_air, 8)
        colour = canvas.blur(levels * open_air[..., None], 8) / (near[..., None] + 1e-6)
        alike = step(-abs(levels - colour).max(2), -0.2, 0.3)
        return np.maximum(open_air, alike * step(near, 0.06, 0.1))

    @cached_property
    def leaves(self) -> Array:
        """What is green and not the subject, from 0 to 1."""
        red, green, blue = np.moveaxis(self.light**0.45, 2, 0)
        greenness = np.minimum(green - blue, green - red + 0.05) / (green + 0.1)
        return step(greenness, 0.07, 0.1) * (1 - self.mask * self.has_edges) * (1 - self.sky)

    @property
    def has_sky(self) -> bool:
        """Whether there is enough of it to change."""
        return bool(self.sky.mean() > _LEAST_SHARE)

    @property
    def has_leaves(self) -> bool:
        """Whether there are enough of them to change."""
        return self.outdoors and bool(self.leaves.mean() > _LEAST_SHARE)


Effect = Callable[[Array, Scene, Canvas, float], Array]
"""From linear light to linear light. The last argument is an amount up to 1."""
