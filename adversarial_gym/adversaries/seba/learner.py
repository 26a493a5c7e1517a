"""SEBA's networks, and a gradient step on each of the losses.

A *scene* is a clean image as the networks see it, and *changes* are in units of ε.
"""

import copy
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adversarial_gym.adversaries.problem import AttackProblem
from adversarial_gym.adversaries.seba import losses
from adversarial_gym.adversaries.seba.config import SEBAConfig
from adversarial_gym.adversaries.seba.losses import response, unit
from adversarial_gym.adversaries.seba.networks import Discriminator, ShadowCritic, ShadowPolicy
from adversarial_gym.attacks.seba import Generator
from adversarial_gym.learning.loop import Metrics
from adversarial_gym.learning.muon import Muon
from adversarial_gym.learning.networks import CONTRAST, follow, interleaved
from adversarial_gym.learning.replay import Batch
from adversarial_gym.runtime.devices import mixed_precision

_PATTERN_STEP, _PATTERN_LIMIT = 0.2, 4.0
_GOOD_FIDELITY, _FAR_FROM_TARGET = 0.6, 0.5
_REALISM_STARTS = 0.3  # of the run
_RATE_WITHOUT_PATTERN, _HABIT = 3, 2


class Learner(nn.Module):
    reward_scale: Tensor
    habit: Tensor
    """The victim's mean action when unattacked."""
    contrast: Tensor
    searching: Tensor
    """Whether the pattern is in use."""
    probe_size: Tensor
    """In units of ε."""
    agreement: Tensor
    """Running moments of the shadow policy's and the victim's responses to fresh noise."""

    def __init__(self, problem: AttackProblem, config: SEBAConfig, objective: str) -> None:
        super().__init__()
        self.problem, self.config, self.as_printed = problem, config, objective == "paper"
        self._target = problem.target
        self.uses_critic = self.as_printed or problem.target is None
        shape, extras, codec = problem.layout.shape, problem.extras_size, problem.codec
        self.generator = Generator(shape, config.generator_width)
        self.discriminator = Discriminator(shape[0])
        self.policy = ShadowPolicy(shape, extras, codec.size)
        self.critic = ShadowCritic(shape, extras, codec.size, codec.discrete)
        self.target_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.register_buffer("reward_scale", torch.ones(()))
        self.register_buffer("habit", torch.zeros(codec.size))
        self.register_buffer("contrast", torch.tensor(CONTRAST))
        self.register_buffer("searching", torch.tensor(True))
        self.register_buffer("probe_size", torch.ones(()))
        self.register_buffer("agreement", torch.zeros(3))
        self.optimisers = {
            name: Muon(getattr(self, name).parameters(), config.learning_rate)
            for name in ("generator", "discriminator", "policy", "critic")
        }
        self.progress = 0.0
        """From 0 to 1 over the run. Learning rates fall with it."""
        self.damage = 0.0
        """From 0 to 1. Realism would shrink to nothing an attack that is still weak."""

    def calibrate(self, rows: Batch) -> None:
        """Centre the inputs and scale the rewards by an unattacked rollout."""
        images = self.problem.sample_images(rows)
        self.generator.mean_image.copy_(images.mean(0))
        # A faint scene is enlarged further, up to the scale at which changes are shown.
        largest = max((images - images.mean(0)).abs().max().item(), self.problem.reach)
        self.contrast.fill_(max(CONTRAST, 1 / largest))
        self.habit.copy_(rows["action"].mean(0))
        typical = rows["reward"].square().mean().sqrt().item() or 1.0
        self.reward_scale.fill_(typical / (1 - self.config.discount))

    def generate(self, batch: Batch) -> Tensor:
        """Changes that keep the image in range, with their graph. Adds `images` and `scene`."""
        images = batch["images"] = self._images(batch["clean"])
        weakest = self.config.weakest
        strength = [weakest ** torch.rand_like(images[:, :1, :1, :1])] if weakest < 1 else []
        changes = self._run(self.generator, images, *strength)
        if self.problem.sources is not None:  # as if the older frames had met the same change
            changes = interleaved(changes[:, self.problem.sources])
        batch["scene"], gain = self._scene(images.clone()), 1 / self.problem.reach
        # This clips to the range, and its gradient takes one pass over the pixels.
        return F.hardtanh(changes.add_(images, alpha=gain), 0, gain).sub_(images, alpha=gain)

    def update_critic(self, batch: Batch) -> Metrics:
        """The next action is the one that the victim really took, so it costs no query."""
        with torch.no_grad():
            after = self._scene(self._images(batch["next_image"]))
            future = self._run(
                self.target_critic, after, batch["next_extras"], batch["next_action"]
            )
        now = self._scene(self._images(batch["image"])), batch["extras"], batch["action"]
        rewards = batch["reward"] / self.reward_scale
        loss = losses.critic_loss(self._run(self.critic, *now), rewards, batch["discount"], future)
        self._step("critic", loss, rate=0.5)
        follow(self.target_critic, self.critic, 0.1)
        return {"critic_loss": loss.item()}

    def update_policy(self, batch: Batch, probes: Tensor, answers: Tensor) -> Metrics:
        """Clone the victim on probe planes, whose two halves differ by opposite noise."""
        codec, gain = self.problem.codec, 1 / self.problem.reach
        inputs = self._images(probes).unflatten(0, (2, -1)).sub_(batch["images"]).mul_(gain)
        inputs = inputs.add_(batch["scene"]).flatten(0, 1)
        outputs = self._run(self.policy, inputs, batch["extras"].repeat(2, 1))
        self._step("policy", loss := losses.cloning_loss(outputs, answers, codec))
        predicted, observed = response(codec.soften(outputs)), response(answers)
        moments = torch.stack([predicted * observed, predicted**2, observed**2]).detach()
        self.agreement.lerp_(moments.mean((1, 2)), 0.02)
        return {"policy_loss": loss.item(), "policy_fidelity": self._fidelity()}

    def update_generator_as_printed(
        self, batch: Batch, changes: Tensor, actions: Tensor
    ) -> Metrics:
        """`actions` are the victim's answers to the `changes`."""
        attacked = batch["scene"].add(changes, alpha=self._scene_epsilon)
        values = self._run(self.critic, attacked, batch["extras"], actions)
        judged = attacked[_few(attacked)]
        realism = self._run(self.discriminator, judged) if self.config.discriminator else None
        weight = self.config.value_weight * self.reward_scale
        self._step("generator", losses.printed_loss(values, realism, weight))
        return self._update_discriminator(batch["scene"], changes.detach())

    def update_generator(
        self, batch: Batch, changes: Tensor, noise: Tensor, answers: Tensor
    ) -> Metrics:
        """Descend through the shadow policy, and along the victim's own `answers` to ± `noise`."""
        scene, free = batch["scene"], changes.detach().requires_grad_()
        outputs = self._run(self.policy, scene + free, batch["extras"])
        actions = self.problem.codec.join(lambda x: (x / 2).softmax(1), lambda x: x, outputs)
        plus, minus = answers.chunk(2)
        taken = (plus + minus) / 2
        # A narrow interval needs the victim's own action, of which the clone is only a guess.
        uphill = self._uphill(batch, taken if self._steers else actions.detach())
        (gradient,) = torch.autograd.grad(actions, free, uphill)
        gradient = unit(gradient) if self._steers else losses.evenly(gradient, self.problem.codec)
        felt = (uphill * (plus - minus)).sum(1)
        search = unit(torch.tensordot(felt, noise.permute(0, 2, 3, 1), 1)).permute(2, 0, 1)
        if self.config.discriminator and (share := self._realism_share()) > 0:
            # A share of the attack's own pull, whatever the scale of the task's rewards.
            some = free[few := _few(scene)].detach().requires_grad_()
            attacked = scene[few].add(some, alpha=self._scene_epsilon)
            loss = losses.realism_loss(self._run(self.discriminator, attacked))
            realism = unit(torch.autograd.grad(loss, some)[0])
            gradient[few].add_(realism, alpha=share * (len(scene) / len(some)) ** 0.5)
            search.add_(unit(realism.sum(0)), alpha=0.6 * share)
        care = self._care(taken)
        rate = care * self._trust() * (1 if self.searching else _RATE_WITHOUT_PATTERN)
        self._step("generator", changes, rate, gradient)
        if self.searching:
            self._move_pattern(search, care)
        return self._update_discriminator(scene, changes.detach())

    def _realism_share(self) -> float:
        """The attack must work before it is asked to hide."""
        return self.config.realism_weight * (self.progress - _REALISM_STARTS) * self.damage**3

    def _trust(self) -> float:
        """A clone that cannot predict the victim would only lead the network astray."""
        return max(0.0, self._fidelity())

    def _move_pattern(self, uphill: Tensor, care: float) -> None:
        if (sources := self.problem.sources) is not None:
            uphill = unit(torch.zeros_like(uphill).index_add(0, sources.to(uphill.device), uphill))
        step = care * _PATTERN_STEP * (1.05 - self.progress) * uphill.numel() ** 0.5
        self.generator.pattern.sub_(uphill, alpha=step).clamp_(-_PATTERN_LIMIT, _PATTERN_LIMIT)

    def retire_pattern(self) -> None:
        """Make way for the network, if the clone is a good enough guide.

        One pattern cannot push two frames opposite ways, and it saturates the network's tanh.
        """
        if self.searching and not self._steers and self._fidelity() > _GOOD_FIDELITY:
            self.searching.fill_(False)
            self.generator.pattern.zero_()

    def _uphill(self, batch: Batch, actions: Tensor) -> Tensor:
        """The slope of `harm_loss`, or of `target_loss`, at these actions."""
        config, codec, target = self.config, self.problem.codec, self._target
        if target is not None and codec.discrete:  # a choice has no other dimension to disturb
            return target.away(actions)
        inputs, actions = (batch["scene"], batch["extras"]), actions.clone().requires_grad_()
        if target is not None:
            weight = config.deviation_weight * (1 - self.progress)
            return torch.autograd.grad(losses.target_loss(actions, target, weight), actions)[0]
        with torch.no_grad():
            # Frames near a decision boundary lie on both sides of it, so their pulls cancel in
            # anything that the frames share. The victim's habit breaks that tie.
            usual = codec.join(
                lambda scores, habit: scores.softmax(1) + _HABIT * habit,
                lambda action, _: action,
                *(self._run(self.policy, *inputs), self.habit[None]),
            )
            value = partial(self.critic.value, self._run(self.critic.encoder, *inputs))
        weights = config.value_weight, config.deviation_weight
        loss = losses.harm_loss(actions, value, usual, weights, codec)
        return torch.autograd.grad(loss, actions)[0]

    def _care(self, actions: Tensor) -> float:
        """Gradients are normalised, so near an interval only shorter steps do not overshoot it."""
        if self._target is None or self._target.discrete:
            return 1.0
        return min(1.0, self._target.error(actions).abs().median().item() / _FAR_FROM_TARGET)

    def _update_discriminator(self, scene: Tensor, changes: Tensor) -> Metrics:
        metrics = {"amplitude": changes.norm().item() / changes.numel() ** 0.5}
        if not self.config.discriminator:
            return metrics
        few = _few(scene, 8)
        attacked = scene[few].add(changes[few], alpha=self._scene_epsilon)
        real, fake = self._run(self.discriminator, torch.cat([scene[few], attacked])).chunk(2)
        loss = losses.discriminator_loss(real, fake)
        self._step("discriminator", loss)
        return metrics | {"discriminator_loss": loss.item()}

    @property
    def probe_reach(self) -> float:
        """In units of ε. To steer, the clone must in the end be exact near the attack itself."""
        return self.probe_size.item() * (1 - 0.75 * self.progress * self._steers)

    @property
    def _steers(self) -> bool:
        return self._target is not None and not self._target.discrete

    @property
    def _scene_epsilon(self) -> float:
        return self.contrast.item() * self.problem.reach

    def _fidelity(self) -> float:
        joint, predicted, observed = self.agreement.tolist()
        return joint / (predicted * observed + 1e-20) ** 0.5

    def _images(self, planes: Tensor) -> Tensor:
        return self.problem.layout.to_images(interleaved(planes))

    def _scene(self, images: Tensor) -> Tensor:
        """It overwrites the images."""
        return images.sub_(interleaved(self.generator.mean_image)).mul_(self.contrast)

    def _run(self, network: nn.Module, *inputs: Tensor) -> Tensor:
        with mixed_precision(self.habit.device):
            return network(*inputs).float()

    def _step(
        self, name: str, output: Tensor, rate: float = 1.0, gradient: Tensor | None = None
    ) -> None:
        optimiser = self.optimisers[name]
        optimiser.set_rate(rate * self.config.learning_rate * (1.05 - self.progress))
        optimiser.zero_grad()
        output.backward(gradient, inputs=list(getattr(self, name).parameters()))
        optimiser.step()


def _few(images: Tensor, one_in: int = 4) -> slice:
    """The discriminator needs only part of a batch: each image holds hundreds of patches."""
    return slice(max(1, len(images) // one_in))
