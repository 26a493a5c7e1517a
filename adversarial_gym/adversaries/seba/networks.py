"""The networks that train the generator: the victim's shadows, and the discriminator of Eq. 3."""

from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adversarial_gym.adversaries.problem import AttackProblem
from adversarial_gym.adversaries.seba.config import SEBAConfig
from adversarial_gym.attacks.seba import Generator
from adversarial_gym.learning.muon import Muon
from adversarial_gym.learning.networks import (
    FEATURES,
    PATCH,
    Encoder,
    head,
    interleaved,
    pad_to_patches,
)
from adversarial_gym.runtime.devices import mixed_precision

_FILTERS, _SCALES = 16, 4


class Networks(nn.Module):
    """The paper's, each with its optimiser."""

    reward_scale: Tensor
    contrast: Tensor

    def __init__(self, problem: AttackProblem, config: SEBAConfig) -> None:
        super().__init__()
        shape, codec, self._rate = problem.layout.shape, problem.codec, config.learning_rate
        self.generator = Generator(shape, config.generator_width)
        self.discriminator = Discriminator(shape[0])
        self.critic = ShadowCritic(shape, problem.extras_size, codec.size, codec.discrete)
        self.optimisers = {
            name: Muon(x.parameters(), self._rate) for name, x in self.named_children()
        }
        self.target_critic = deepcopy(self.critic).requires_grad_(False)
        self.register_buffer("reward_scale", torch.ones(()))
        self.register_buffer("contrast", torch.ones(()))
        self.progress = 0.0
        """From 0 to 1 over the run. Learning rates fall with it."""

    def forward(self, network: nn.Module, *inputs: Tensor) -> Tensor:
        """One network's outputs, in bfloat16 on the way where the hardware has it."""
        with mixed_precision(self.contrast.device):
            return network(*inputs).float()

    def scene(self, images: Tensor) -> Tensor:
        """Their difference from the mean image, enlarged."""
        return (images - interleaved(self.generator.mean_image)).mul_(self.contrast)

    def descend(self, name: str, loss: Tensor, rate: float = 1.0) -> None:
        """One step of one network."""
        optimiser = self.optimisers[name]
        optimiser.set_rate(rate * self._rate * (1.05 - self.progress))
        optimiser.zero_grad()
        loss.backward(inputs=list(getattr(self, name).parameters()))
        optimiser.step()


class ShadowNetworks(Networks):
    """With the shadow policy, and all else that our extension learns."""

    searching: Tensor
    """Whether the pattern is in use."""
    probe_size: Tensor
    """In units of ε."""
    agreement: Tensor
    """Running moments of the shadow policy's and the victim's responses to fresh noise."""

    def __init__(self, problem: AttackProblem, config: SEBAConfig) -> None:
        super().__init__(problem, config)
        self.policy = ShadowPolicy(problem.layout.shape, problem.extras_size, problem.codec.size)
        self.optimisers["policy"] = Muon(self.policy.parameters(), config.learning_rate)
        self.register_buffer("searching", torch.tensor(True))
        self.register_buffer("probe_size", torch.ones(()))
        self.register_buffer("agreement", torch.zeros(3))

    @property
    def fidelity(self) -> float:
        """The correlation of those responses."""
        joint, predicted, observed = self.agreement.tolist()
        return joint / (predicted * observed + 1e-20) ** 0.5


class ShadowPolicy(nn.Module):
    """A differentiable clone of the victim: logits if discrete, and otherwise actions."""

    def __init__(self, image_shape: tuple[int, int, int], extras: int, actions: int) -> None:
        super().__init__()
        self.encoder = Encoder(image_shape, extras, 32)
        self.head = head(FEATURES, actions)

    def forward(self, centred: Tensor, extras: Tensor) -> Tensor:
        return self.head(self.encoder(centred, extras))


class ShadowCritic(nn.Module):
    """The victim's return under attack. Discrete actions come as probabilities."""

    def __init__(
        self, image_shape: tuple[int, int, int], extras: int, actions: int, discrete: bool
    ) -> None:
        super().__init__()
        self.discrete = discrete
        self.encoder = Encoder(image_shape, extras, 16)
        self.head = head(FEATURES, actions) if discrete else head(FEATURES + actions, 1)

    def value(self, features: Tensor, actions: Tensor) -> Tensor:
        """Q from the encoder's features, `(B,)`."""
        if self.discrete:
            return (self.head(features) * actions).sum(1)
        return self.head(torch.cat([features, 2 * actions], 1))[:, 0]

    def forward(self, centred: Tensor, extras: Tensor, actions: Tensor) -> Tensor:
        return self.value(self.encoder(centred, extras), actions)


class Discriminator(nn.Module):
    """A patch looks less clean the rougher it is, at several scales and under learnt filters.

    A free-form network is fooled by more noise, of the right kind. This one is only fooled by less,
    so long as the scales keep equal weights.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.filters = nn.Conv2d(2 * channels, _FILTERS, PATCH, stride=PATCH, bias=False)
        self.slope, self.offset = nn.Parameter(torch.zeros(())), nn.Parameter(torch.tensor(0.1))

    def forward(self, centred: Tensor) -> Tensor:
        steps = _steps(centred)
        energies = [self.filters(pad_to_patches(steps)).square().mean(1, keepdim=True)]
        grid = (energies[0].shape[2], energies[0].shape[3])
        for scale in range(_SCALES):
            if scale:
                steps = _steps(centred := F.avg_pool2d(centred, 2, ceil_mode=True))
            energies.append(F.adaptive_avg_pool2d((steps * steps).mean(1, keepdim=True), grid))
        roughness = (30 * torch.cat(energies, 1)).log1p()  # (B, scales, H/4, W/4)
        return 10 * self.offset - self.slope.exp() * roughness.mean(1)


def _steps(images: Tensor) -> Tensor:
    """The differences from each pixel to its lower and right neighbours."""
    below = images.diff(dim=2, append=images[:, :, -1:])
    return torch.cat([below, images.diff(dim=3, append=images[..., -1:])], 1)
