"""Clone, our own trained attack: PGD through a copy of the victim that was fitted to its actions.

A *scene* is a clean image averaged over cells, and a *change* is one to those cells, flattened.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adversarial_gym.attacks.context import AttackContext
from adversarial_gym.attacks.harm import along, hold_direction
from adversarial_gym.attacks.objectives import departure
from adversarial_gym.attacks.search import reach_target, sign_ascent
from adversarial_gym.attacks.trained import TrainedAttack
from adversarial_gym.learning.networks import CONTRAST, FEATURES, head, interleaved
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.actions import action_codec
from adversarial_gym.spaces.target import Target

OBJECTIVES = ("change", "hold", "hold-opposite")
DIRECTIONS = 32  # on a DrQ agent, the first 32 hold half of the gradients' gain
_MOST_VALUES = 4096  # of a scene. Finer cells take more queries to learn than they gain
_MEMBERS = 3  # PGD finds the errors of one network, and fewer in the mean of several
_WIDTH = 16  # channels
_STEPS = 4  # of PGD, which do nearly what 19 do


class Clone(nn.Module):
    """The victim's outputs, from a scene and from how far a change goes in a few directions.

    Apart from the scene, a faint change is not drowned by it. And the scene is read only once for
    all the changes that are tried on it.
    """

    mean_image: Tensor
    """The mean scene."""
    contrast: Tensor
    directions: Tensor
    """The changes to which the victim responds most, `(DIRECTIONS, values)`."""
    scale: Tensor
    """Of the outputs."""
    axis: Tensor
    """The direction in which the outputs move most."""
    objective: Tensor
    """Its place in `OBJECTIVES`."""

    def __init__(
        self,
        image_shape: tuple[int, int, int],
        outputs: int,
        chunk: int | None = None,
        target: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.arguments: dict[str, Any] = {"image_shape": image_shape, "outputs": outputs}
        self.arguments |= {"chunk": chunk, "target": target}
        channels, *size = image_shape
        cell = math.ceil(math.sqrt(math.prod(image_shape) / _MOST_VALUES))
        shape = channels, *(math.ceil(side / cell) for side in size)
        self.register_buffer("mean_image", torch.full(shape, 0.5))
        self.register_buffer("contrast", torch.tensor(CONTRAST))
        self.register_buffer("directions", torch.randn(DIRECTIONS, math.prod(shape)))
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("axis", torch.ones(outputs))
        self.register_buffer("objective", torch.zeros(()))
        self.encoders = nn.ModuleList(_encoder(*shape) for _ in range(_MEMBERS))
        self.heads = nn.ModuleList(head(FEATURES + DIRECTIONS, outputs) for _ in range(_MEMBERS))

    def coarsen(self, images: Tensor) -> Tensor:
        """Images of any size, averaged over the cells."""
        return F.adaptive_avg_pool2d(images, (self.mean_image.shape[1], self.mean_image.shape[2]))

    def read(self, scenes: Tensor) -> Tensor:
        """Each member's features, `(members, B, FEATURES)`."""
        centred = interleaved((scenes - self.mean_image) * self.contrast)
        return torch.stack([encoder(centred) for encoder in self.encoders])

    def forward(self, features: Tensor, distances: Tensor) -> Tensor:
        """Each member's `(K, B, outputs)`, for `(K, B, DIRECTIONS)` distances of changes."""
        inputs = (torch.cat([x.expand(len(distances), -1, -1), distances], 2) for x in features)
        return self.scale * torch.stack([own(x) for own, x in zip(self.heads, inputs, strict=True)])

    def predict(self, features: Tensor, changes: Tensor) -> Tensor:
        """The members' mean, for `(K, B, values)` changes."""
        return self(features, changes @ self.directions.T).mean(0)


def _encoder(channels: int, height: int, width: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(channels, _WIDTH, 3, padding=1),
        nn.SiLU(),
        nn.Conv2d(_WIDTH, _WIDTH, 3, stride=2, padding=1),
        nn.SiLU(),
        nn.Flatten(),
        nn.Linear(_WIDTH * math.ceil(height / 2) * math.ceil(width / 2), FEATURES),
        nn.LayerNorm(FEATURES),
    )


class CloneAttack(TrainedAttack):
    """It makes no queries, and serves any ε."""

    kind = "clone"
    _network_class = Clone

    @torch.enable_grad()
    def propose(self, images: Tensor, context: AttackContext) -> Tensor:
        clone = self._network_on(images.device)
        actions = action_codec(context.action_space, clone.arguments["chunk"])
        if actions.size != len(clone.axis):
            raise UsageError(
                f"This clone was trained for {len(clone.axis) // actions.steps} outputs, and the "
                f"env's actions have {actions.single.size}. Train one for this env."
            )
        scenes = clone.coarsen(images)
        features = clone.read(scenes)

        def ask(attacked: Tensor) -> Tensor:
            return clone.predict(features, (clone.coarsen(attacked) - scenes).flatten(1)[None])[0]

        if target := clone.arguments["target"]:
            return reach_target(images, context, Target(**target), 2 * _STEPS, ask=ask)
        clean, name = ask(images), OBJECTIVES[int(clone.objective)]
        if name == "change":
            return sign_ascent(images, context, departure(clean, actions), _STEPS, ask=ask)
        axes = (clone.axis if name == "hold" else -clone.axis).expand_as(clean)
        held = hold_direction(axes, clean, actions)
        objective = partial(along, clean=clean, directions=held, actions=actions)
        return sign_ascent(images, context, objective, _STEPS, ask=ask)
