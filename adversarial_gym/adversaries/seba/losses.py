"""What SEBA's networks minimise: the paper's Eqs. 2 and 3, and then our extension's losses."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from adversarial_gym.attacks.objectives import BEYOND
from adversarial_gym.spaces.actions import ActionCodec
from adversarial_gym.spaces.target import EncodedTarget

_AT_A_BOUND, _PAIRED = 0.8, 2


def critic_loss(values: Tensor, rewards: Tensor, discounts: Tensor, next_values: Tensor) -> Tensor:
    """Eq. 2: ½ (Q(s, a) - r - discount Q'(s', a'))²."""
    return 0.5 * F.mse_loss(values, rewards + discounts * next_values.detach())


def realism_loss(logits: Tensor) -> Tensor:
    """-log D."""
    return F.softplus(-logits).mean()


def discriminator_loss(real: Tensor, fake: Tensor) -> Tensor:
    """-log D(s) - log(1 - D(s')), from logits."""
    return realism_loss(real) + realism_loss(-fake)


def printed_loss(values: Tensor, realism: Tensor | None, weight: Tensor) -> Tensor:
    """Eq. 3: λ Q(s', a) - log D(s'), with the victim's answer `a` held fixed."""
    return weight * values.mean() + (0 if realism is None else realism_loss(realism))


def cloning_loss(outputs: Tensor, answers: Tensor, codec: ActionCodec) -> Tensor:
    """The shadow policy's. The two halves of the batch differ by opposite noise."""
    distance = codec.total(
        lambda scores, chosen: F.cross_entropy(scores, chosen, reduction="none"),
        lambda actions, taken: (actions - taken).square().mean(1),
        *(outputs, answers),
    )
    # The scene cancels within a pair, which leaves the effect of the noise to be learnt.
    return distance.mean() + _PAIRED * F.mse_loss(
        response(codec.soften(outputs)), response(answers)
    )


def harm_loss(
    actions: Tensor,
    value: Callable[[Tensor], Tensor],
    usual: Tensor,
    weights: tuple[float, float],
    codec: ActionCodec,
) -> Tensor:
    """Q(s, action) in the clean state, plus the action's likeness to the `usual` one.

    Each term is made linear, with a slope of 1, so that the task's rewards do not set the balance.
    """
    possible = actions.detach().clamp(-1, 1).requires_grad_()
    (gain,) = torch.autograd.grad(value(possible).sum(), possible)
    gain = codec.join(lambda scores, _: scores, _not_homeward, _centred(gain, codec), usual)
    uphill = weights[0] * unit(gain) + weights[1] * evenly(_back(actions, usual, codec), codec)
    return (actions * _within_bounds(uphill, actions)).sum()


def target_loss(actions: Tensor, target: EncodedTarget, weight: float) -> Tensor:
    """The miss, plus the distance of a continuous action's other dimensions from one corner."""
    # An agent whose other joints are held at their bounds sees few scenes, and is easier to steer.
    inward = _within_bounds(-actions.detach().mean(0).sign().expand_as(actions), actions)
    inward[:, target.columns] = 0
    return (actions * (unit(target.away(actions.detach())) + weight * unit(inward))).sum()


def response(pairs: Tensor) -> Tensor:
    """The answers to plus some noise, less those to minus it."""
    return torch.sub(*pairs.chunk(2))


def unit(gradient: Tensor) -> Tensor:
    """Of length 1, or else zero."""
    return gradient / (gradient.norm() + 1e-20)


def evenly(gradients: Tensor, codec: ActionCodec) -> Tensor:
    """Each frame gets the same say, or those where an action is saturated would have none.

    Not so for a choice, where the frames near a decision boundary are the ones that can be won.
    """
    if codec.discrete:
        return unit(gradients)
    lengths = torch.linalg.vector_norm(gradients, dim=tuple(range(1, gradients.ndim)), keepdim=True)
    return gradients * (unit(lengths.sign()) / lengths.clamp(min=1e-20))


def _centred(outputs: Tensor, codec: ActionCodec) -> Tensor:
    """A shift of all of a choice's scores changes no action."""
    return codec.join(lambda part: part - part.mean(1, keepdim=True), lambda part: part, outputs)


def _not_homeward(gain: Tensor, usual: Tensor) -> Tensor:
    """Whatever a poor critic says, it is no harm to push an action to the bound that it sits at."""
    return gain * ((usual.abs() < _AT_A_BOUND) | (gain * usual > 0))


def _back(actions: Tensor, usual: Tensor, codec: ActionCodec) -> Tensor:
    """The way to the usual action."""
    offsets = BEYOND * usual - actions.detach().clamp(-1, 1)
    return codec.join(
        lambda choice, _: choice, lambda _, offset: offset, _centred(usual, codec), offsets
    )


def _within_bounds(uphill: Tensor, actions: Tensor) -> Tensor:
    """Descending further past an action's bound would change nothing in the env."""
    return torch.where((actions.abs() > 1) & (uphill * actions < 0), 0, uphill)
