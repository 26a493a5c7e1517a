"""PA-AD (Sun et al., 2022): a director picks a direction in action space, and FGSM follows."""

from typing import Any

import torch
from torch import Tensor, nn

from adversarial_gym.attacks.context import AttackContext
from adversarial_gym.attacks.objectives import margin, slope
from adversarial_gym.attacks.trained import TrainedAttack
from adversarial_gym.learning.networks import CONTRAST, FEATURES, Encoder, head
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.victims.access import Access


class Director(nn.Module):
    """Images to logits of a target action if discrete, and otherwise to a direction."""

    mean_image: Tensor

    def __init__(self, image_shape: tuple[int, int, int], action_size: int) -> None:
        super().__init__()
        self.arguments: dict[str, Any] = {"image_shape": image_shape, "action_size": action_size}
        self.register_buffer("mean_image", torch.full(tuple(image_shape), 0.5))
        self.encoder, self.head = Encoder(image_shape, 0, 16), head(FEATURES, action_size)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.encoder((images - self.mean_image) * CONTRAST))


class PAADAttack(TrainedAttack):
    """It spends one query a step, for the victim's gradient."""

    kind = "pa-ad"
    needs = Access.GRADIENTS
    _network_class = Director

    def propose(self, images: Tensor, context: AttackContext) -> Tensor:
        return follow(images, self._outputs(images), context)


def follow(images: Tensor, direction: Tensor, context: AttackContext) -> Tensor:
    """One signed gradient step that moves the victim's outputs along `direction`."""
    images = images.detach().requires_grad_()
    outputs = context.network(images)
    if outputs.shape != direction.shape:
        raise UsageError(
            f"This PA-AD director was trained for {direction.shape[1]} actions, and the env has "
            f"{outputs.shape[1]}. Train one for this env."
        )
    progress = context.actions.total(
        lambda scores, aim: -margin(scores, aim.argmax(1)),
        lambda action, aim: (action * aim).sum(1),
        outputs,
        direction,
    )
    return images.detach().addcmul(slope(progress, images).sign(), context.radius)
