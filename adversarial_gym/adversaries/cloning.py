"""Fitting a network to the victim's answers to probes, for `clone` and SEBA's shadow policy."""

import torch.nn.functional as F
from torch import Tensor

from adversarial_gym.spaces.actions import ActionCodec

_WITHIN_A_FRAME = 4  # the weight on what the probes of one frame do not share
_LARGEST_PROBE = 0.5  # of the pixel range
_FELT = 0.05  # the least change of an output that counts as a response
_FEW = 0.1  # the share of the probes that must be felt


def cloning_loss(outputs: Tensor, answers: Tensor, codec: ActionCodec) -> Tensor:
    """Cross-entropy or squared error, plus the variance of the error between one frame's probes.

    Both are `(probes, frames, A)`. The scene cancels in that variance, which leaves the effect of
    the probes to be learnt.
    """
    distance = codec.total(
        lambda scores, chosen: F.cross_entropy(scores, chosen, reduction="none"),
        lambda actions, taken: (actions - taken).square().mean(1),
        outputs.flatten(0, 1),
        answers.flatten(0, 1),
    )
    errors = codec.soften(outputs.flatten(0, 1)).view_as(answers) - answers
    return distance.mean() + _WITHIN_A_FRAME * errors.var(0).mean()


def adapt_probe_size(size: float, responses: Tensor, reach: float) -> float:
    """Probes that the victim ignores teach nothing, so they grow until a few are felt.

    The size is in units of `reach`, and at least 1.
    """
    felt = float((responses.abs().amax(-1) > _FELT).float().mean())
    return max(1.0, min(size * (1.1 if felt < _FEW else 0.9), _LARGEST_PROBE / reach))
