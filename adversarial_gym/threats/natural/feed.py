"""One image's frames during one episode, which may come late or not at all."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from adversarial_gym.spaces.layout import ImageLayout
from adversarial_gym.spaces.planes import ImageEntry
from adversarial_gym.spaces.stacks import FrameStack


class Feed:
    """Feeds with one seed drop the same frames."""

    def __init__(self, image: ImageEntry, change: Mapping[str, Any], seed: int) -> None:
        self.seed, self._image, self._stack = seed, image, FrameStack(image, colour=True)
        self._recent: deque[Tensor] = deque(maxlen=change.get("delay", 0) + 1)
        self._drop_chance = change.get("dropped_frames", 0)
        self._drops = np.random.default_rng(seed)
        self._known_fourth = self._likely_fourth = False

    @property
    def has_fourth(self) -> bool:
        """Whether each fourth plane of the newest frame is alpha or depth."""
        size = self._stack.size
        return size % 4 == 0 and (self._known_fourth or (self._likely_fourth and size % 3 > 0))

    def advance(self, now: Tensor, before: Tensor | None, target: Tensor) -> list[Tensor]:
        """Write the stack into `target`, and return the views of its frames that are new."""
        size = self._stack.frame_size(now)
        self._recent.append(now)
        if before is None:
            self._look_for_fourth(now)
            *older, newest = target.split(size)
            return [*(frame for frame in older if frame.any()), newest]  # zeros are padding
        dropped = self._drop_chance > 0 and self._drops.random() < self._drop_chance
        target[:-size] = before[size:]
        target[-size:] = (before if dropped else self._recent[0])[-size:]
        return [] if dropped else [target[-size:]]

    def _look_for_fourth(self, now: Tensor) -> None:
        """Grey frames that never move through their stack, as with frame skip, still look alike."""
        if isinstance(image := self._image, ImageLayout) and image.channels % 4 == 0:
            self._known_fourth = bool(image.has_fourth(now[None]))
            alike = image.axes == "CHW" and (now[-1] == now[-2]).float().mean() > 1 / 2
            self._likely_fourth = not alike and self._stack.size % 4 == 0
