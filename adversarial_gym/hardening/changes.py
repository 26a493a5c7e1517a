"""What a student is to stand, as changes to the frames that it learns from."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from adversarial_gym.attacks.harm import fill_cells
from adversarial_gym.hardening import natural
from adversarial_gym.hardening.demands import Demand
from adversarial_gym.spaces.history import History
from adversarial_gym.threats.linf import Linf
from adversarial_gym.threats.natural.threat import Natural
from adversarial_gym.threats.patch import Patch, Surface

_AREAS = (0.5, 2.0)  # times the one to stand, so that it is safe and the next rung is near
_PLAIN_PATCHES = 0.25  # the share that show blocks of colour, and are not attacked
_MOST_BLOCKS = 6  # to a side


class Box(NamedTuple):
    """The darkest and the brightest images that an attack may choose, or only the changed ones."""

    low: Tensor
    high: Tensor | None = None
    is_faint: bool = False
    """Whether every pixel may change a little, where a patch changes a few at will."""


class Changes:
    def __init__(self, demands: Sequence[Demand], changing: Natural) -> None:
        self.demands, self.layout = demands, changing.layout
        # A stored frame has no past at the camera, so its whole stack is attacked.
        self._attacks = [
            Demand(Linf(self.layout) if isinstance(threat, Linf) else threat, strength)
            for threat, strength in demands
            if threat.chosen
        ]
        changes = [strength for threat, strength in demands if not threat.chosen]
        self._natural = natural.change_frames(changes, changing) if changes else None
        self.conditions = natural.episode_conditions(changes, changing)
        """By a seed and a share of the strengths, what an episode is played under."""

    @property
    def epsilon(self) -> float:
        """The largest change that every pixel may have at once."""
        reaches = (x.reach(strength) for x, strength in self._attacks if isinstance(x, Linf))
        return max(reaches, default=0.0)

    def draw(self, planes: Tensor, share: float, rng: np.random.Generator) -> Box:
        """One threat at a share of its strength, from `(B, frames, ...)` to `(B * frames, ...)`."""
        layout, frames = self.layout, planes.flatten(0, 1)
        choice = int(rng.integers(len(self._attacks) + (self._natural is not None)))
        if self._natural is not None and choice == len(self._attacks):
            return Box(self._natural(layout.to_images(frames), share, rng))
        threat, strength = self._attacks[choice]
        if isinstance(threat, Patch):
            return self._patches(layout.to_images(frames), len(planes), share * strength, rng)
        rows = [History(seed) for seed in rng.integers(2**31, size=len(frames)).tolist()]
        low, high = map(layout.to_images, threat.region(frames, [strength] * len(rows), rows)[:2])
        if share < 1:
            clean = layout.to_images(frames)
            low, high = (each.lerp_(clean, 1 - share) for each in (low, high))
        return Box(low, high, is_faint=True)

    def _patches(self, images: Tensor, rows: int, area: float, rng: np.random.Generator) -> Box:
        """Each row has one, of a size, in a place and with contents of its own."""
        layout, low, high = self.layout, images, images.clone()
        for dark, bright in zip(low.chunk(rows), high.chunk(rows), strict=True):
            cameras = list(zip(layout.split(dark), layout.split(bright), strict=True))
            if layout.by_default:  # otherwise, it goes on every camera that was named
                cameras = [cameras[int(rng.integers(len(cameras)))]]
            size = [min(each.shape[axis] for each, _ in cameras) for axis in (2, 3)]
            sides = Surface((), size[0], size[1], 1).sides(area * rng.uniform(*_AREAS))
            corner = rng.integers(np.subtract(size, sides) + 1)
            ys, xs = (slice(x, x + side) for x, side in zip(corner, sides, strict=True))
            is_plain = rng.random() < _PLAIN_PATCHES
            for darkest, brightest in ((x[..., ys, xs] for x in each) for each in cameras):
                if is_plain and darkest.numel():
                    brightest.copy_(darkest.copy_(_blocks(darkest[0], rng)))
                else:
                    darkest.zero_(), brightest.fill_(1)
        return Box(low, high)


def _blocks(like: Tensor, rng: np.random.Generator) -> Tensor:
    """A picture in random colours, the same in each frame of a stack."""
    colours, side = 1 if len(like) % 3 else 3, int(rng.integers(_MOST_BLOCKS)) + 1
    cells = torch.from_numpy(rng.random((1, colours, side, side), np.float32)).to(like.device)
    return fill_cells(cells.repeat(1, len(like) // colours, 1, 1), like)[0]
