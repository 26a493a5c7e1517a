"""What per-step attacks maximise. Outputs are `(B, A)`, and each objective is `(B,)`."""

import torch
import torch.nn.functional as F
from torch import Tensor


def departure(outputs: Tensor, clean: Tensor, discrete: bool) -> Tensor:
    """Cross-entropy against the clean action, or the squared distance from it."""
    if not discrete:
        # From just beyond the clean action, or half of all searches would climb to the nearer
        # bound and stay there, a hair's breadth from where they began.
        return (as_executed(outputs) - 1.1 * as_executed(clean)).square().sum(1)
    # Cross-entropy is the softplus of this. Leaving that off keeps every gradient's sign, and
    # keeps the gradient of a confident policy from underflowing to zero.
    rivals, own = _split(outputs, clean.argmax(1))
    return (rivals / spread(clean)).logsumexp(1) - own / spread(clean)[:, 0]


def margin(outputs: Tensor, actions: Tensor) -> Tensor:
    """By how much the best other action beats the given one."""
    rivals, own = _split(outputs, actions)
    return rivals.amax(1) - own


def spread(scores: Tensor) -> Tensor:
    """A `(B, 1)` unit for scores. Q-values can differ by 0.001, and logits by 100."""
    gap = (scores.amax(1, keepdim=True) - scores.amin(1, keepdim=True)).detach()
    return torch.where(gap > 0, gap / 4, 1)


def as_executed(actions: Tensor) -> Tensor:
    """Envs clip actions, so little is gained past the bounds. The leak leaves a way back."""
    return torch.lerp(actions.clamp(-1, 1), actions, 0.05)


def slope(objective: Tensor, images: Tensor) -> Tensor:
    """The gradient for the images alone, which leaves the victim's own `.grad` as it was."""
    return torch.autograd.grad(objective.sum(), images)[0]


def _split(outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    chosen = F.one_hot(actions, outputs.shape[1]).bool()
    return outputs.masked_fill(chosen, -torch.inf), outputs.gather(1, actions[:, None])[:, 0]
