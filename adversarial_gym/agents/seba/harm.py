"""Which way to move the victim's action: the default objective's loss, as a gradient."""

import torch
from torch import Tensor


def unit(gradient: Tensor) -> Tensor:
    return gradient / (gradient.norm() + 1e-20)


def towards_usual(actions: Tensor, usual: Tensor, habit: Tensor, discrete: bool) -> Tensor:
    """The way back to how the victim acts unattacked: here (`usual`), and overall (`habit`)."""
    if not discrete:
        return usual - actions.clamp(-1, 1)
    # Frames near a decision boundary lie on both sides of it, so their pulls cancel in anything
    # that the frames share. The habit breaks that tie.
    return centred(usual + 2 * habit)


def centred(scores: Tensor) -> Tensor:
    """Probabilities sum to one, so only differences between actions are a direction."""
    return scores - scores.mean(1, keepdim=True)


def within_bounds(uphill: Tensor, actions: Tensor) -> Tensor:
    """Descending further past an action's bound would change nothing in the env."""
    return torch.where((actions.abs() > 1) & (uphill * actions < 0), 0, uphill)
