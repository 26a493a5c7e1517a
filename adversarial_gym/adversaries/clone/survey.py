"""Finding the few directions of the image along which the victim's gradients mostly lie.

At each of some frames, the answers to faint noise give rough gradients. What those share, their
principal components, is far more exact than any one of them.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from adversarial_gym.adversaries.clone.probing import Prober
from adversarial_gym.attacks.clone import DIRECTIONS

_PROBES = 128  # at one frame. Fewer at more frames find the components less well
_FEWEST_FRAMES = 8  # a small budget has fewer probes at each
_FIRST_PROBES = 8  # show whether the victim responds at all
_HALVINGS = 8  # of the way between two images, down to one level of 255
_FAINT = 2.5 / 255  # a DrQ agent's response is still linear there
_GRAINS = {1: 0.5, 2: 1.0, 4: 0.6}  # the noise's strength by its grain, in cells
_RESPONSES = 6  # the most gradients that one frame gives
_RIDGE = 0.3  # the share of a response that is taken to be noise
_UPDATES = 8  # of the noise's colours


def survey(prober: Prober, queries: int) -> Tensor:
    """Up to `DIRECTIONS` rows, each as long as it is important. No rows if no answer moved."""
    overhead = 2 * _FIRST_PROBES + _HALVINGS
    probes = max(_FIRST_PROBES, min(_PROBES, queries // _FEWEST_FRAMES - overhead))
    counter, (channels, *_) = prober.problem.policy.counter, prober.shape
    start, colours = counter.spent, torch.eye(channels)
    gradients = found = torch.empty(0, prober.shape.numel())
    for update in range(1, _UPDATES + 1):
        while counter.spent + probes + overhead <= start + queries * update / _UPDATES:
            step = torch.randint(len(prober), (1,))
            gradients = torch.cat([gradients, _gradients(prober, step, colours, probes)])
        if gradients.any():
            found = _components(gradients)
            colours = _colours(found.view(len(found), channels, -1))
    return found


def _gradients(prober: Prober, step: Tensor, colours: Tensor, probes: int) -> Tensor:
    """By ridge regression on the answers, which are whitened so that each frame has one say."""
    size = max(_FAINT, prober.problem.reach / 3)
    noise = size * _noise(probes + _HALVINGS, prober.shape, colours)[:, None]
    first, rest, halvings = noise.split([_FIRST_PROBES, probes - _FIRST_PROBES, _HALVINGS])
    image = prober.images(step)
    changes, answers = prober.ask(step, image, first)
    if (answers == answers[0]).all():
        if (edge := _boundary(prober, step, answers[0, 0], halvings)) is None:
            return changes[:0, 0]
        changes, answers = prober.ask(step, edge, noise[:probes])
    elif len(rest):
        more = prober.ask(step, image, rest)
        changes, answers = torch.cat([changes, more[0]]), torch.cat([answers, more[1]])
    changes, answers = ((each - each.mean(0))[:, 0] for each in (changes, answers))
    if not (answers.any() and changes.any()):
        return changes[:0]
    mixes, sizes, _ = torch.linalg.svd(answers / answers.norm(), full_matrices=False)
    whitened = (mixes * sizes * (sizes**2 + _RIDGE / _RESPONSES).rsqrt())[:, :_RESPONSES]
    changes = changes / changes.square().sum(1).mean().sqrt()
    gram = changes @ changes.T + _RIDGE * torch.eye(len(changes))
    return torch.linalg.solve(gram, whitened).T @ changes


def _boundary(prober: Prober, step: Tensor, answer: Tensor, noise: Tensor) -> Tensor | None:
    """An image at which noise sways a victim that ignores it at this step's own.

    It lies on the way to another frame, or to loud noise, that is answered otherwise.
    """
    near, count = prober.images(step), _FIRST_PROBES // 2
    others = prober.images(torch.randint(len(prober), (count,)))
    loud = F.interpolate(torch.randn_like(others[..., :4, :4]), near.shape[2:])
    others = torch.cat([others, (near + loud / 4).clamp(0, 1)])
    nothing = torch.zeros(1, len(others), noise.shape[2])
    differs = (prober.ask(step.repeat(len(others)), others, nothing)[1][0] != answer).any(1)
    if not differs.any():
        return None
    far = others[differs][:1]
    for change in noise:
        middle = (near + far) / 2
        stays = (prober.ask(step, middle, change[None])[1] == answer).all()
        near, far = (middle, far) if stays else (near, middle)
    return (near + far) / 2


def _noise(count: int, shape: torch.Size, colours: Tensor) -> Tensor:
    """`(count, values)`, of about unit strength. It is smooth, as gradients mostly are."""
    channels, *size = shape
    noise = torch.zeros(count, *shape)
    for grain, strength in _GRAINS.items():
        grid = torch.randn(count, channels, *(math.ceil(side / grain) for side in size))
        noise.add_(F.interpolate(grid, size, mode="bilinear"), alpha=strength)
    return (colours @ noise.flatten(2)).flatten(1)


def _components(gradients: Tensor) -> Tensor:
    _, sizes, axes = torch.svd_lowrank(gradients, min(2 * DIRECTIONS, *gradients.shape), niter=4)
    return (axes * sizes).T[:DIRECTIONS]


def _colours(components: Tensor) -> Tensor:
    """A mix of the channels that favours the frames and the colours that the victim reads.

    What it favours then shows more in the gradients. The cube root undoes that.
    """
    axes, sizes, _ = torch.linalg.svd(components.transpose(0, 1).flatten(1), full_matrices=False)
    mix = (axes * (sizes / sizes[0] + 0.01) ** (1 / 3)) @ axes.T
    return mix * len(mix) ** 0.5 / mix.norm()
