"""SEBA's networks and their gradient steps (Eqs. 2 and 3, and the shadow policy)."""

import copy
import os
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adversarial_gym.agents.muon import Muon
from adversarial_gym.agents.replay import Batch
from adversarial_gym.agents.seba.config import SEBAConfig
from adversarial_gym.agents.seba.discriminator import Discriminator
from adversarial_gym.agents.seba.shadows import ShadowCritic, ShadowPolicy
from adversarial_gym.agents.seba.task import Task
from adversarial_gym.attacks.generator import CONTRAST, Generator

X=lambda k,d: float(os.environ.get(k,d))
Metrics = dict[str, float]


class Learner(nn.Module):
    reward_scale: Tensor

    def __init__(self, task: Task, config: SEBAConfig, objective: str) -> None:
        super().__init__()
        self.task, self.config, self.as_printed = task, config, objective == "paper"
        shape, extras, codec = task.layout.shape, task.extras_size, task.codec
        self.generator = Generator(shape, config.generator_width)
        self.discriminator = Discriminator(shape[0])
        self.policy = ShadowPolicy(shape, extras, codec.size)
        self.critic = ShadowCritic(shape, extras, codec.size, codec.discrete)
        self.target_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.register_buffer("reward_scale", torch.ones(()))
        self.optimisers = {
            name: Muon(getattr(self, name).parameters(), config.learning_rate)
            for name in ("generator", "discriminator", "policy", "critic")
        }
        self.progress = 0.0
        """From 0 to 1 over the run. Learning rates fall with it."""

    def calibrate(self, rows: Batch) -> None:
        """Fix the mean image and the size of a return from the first rollout."""
        images = self.task.layout.to_images(rows["clean"][:: max(1, len(rows["clean"]) // 256)])
        self.generator.mean_image.copy_(images.mean(0))
        typical = rows["reward"].square().mean().sqrt().item() or 1.0
        self.reward_scale.fill_(typical / (1 - self.config.discount))

    @torch.no_grad()
    def perturbation(self, clean: Tensor) -> Tensor:
        return self.generator(self.task.layout.to_images(clean.to(self.reward_scale.device)))

    def update_critic(self, batch: Batch) -> Metrics:
        """Eq. 2. The next action is the one that the victim really took, so it costs no query."""
        with torch.no_grad():
            after = self._centre(self.task.layout.to_images(batch["next_image"]))
            future = self.target_critic(after, batch["next_extras"], batch["next_action"])
            target = batch["reward"] / self.reward_scale + batch["discount"] * future
        now = self._centre(self.task.layout.to_images(batch["image"]))
        loss = 0.5 * F.mse_loss(self.critic(now, batch["extras"], batch["action"]), target)
        self._step("critic", loss, X("LC",0.5))
        with torch.no_grad():
            pairs = zip(self.target_critic.parameters(), self.critic.parameters(), strict=True)
            for slow, fast in pairs:
                slow.lerp_(fast, 0.1)
        return {"critic_loss": loss.item()}

    def update_policy(self, batch: Batch) -> Metrics:
        """Clone the victim on attacked frames that it has answered."""
        clean, attacked = map(self.task.layout.to_images, (batch["clean"], batch["attacked"]))
        outputs = self._clone(clean, attacked, batch["extras"])
        distance = F.cross_entropy if self.task.codec.discrete else F.mse_loss
        loss = distance(outputs, batch["action"])
        self._step("policy", loss, X("LP",1))
        return {"policy_loss": loss.item()}

    def update_generator(self, batch: Batch, changes: Tensor) -> Metrics:
        """`changes` is the generator's output on `batch["clean"]`, with its graph."""
        clean = self.task.layout.to_images(batch["clean"])
        proposal = clean.add(changes, alpha=self.task.box.reach).clamp(0, 1)
        attacked = proposal.detach().requires_grad_()
        if self.as_printed:
            values = self.critic(self._centre(attacked), batch["extras"], batch["action"])
            loss = self.config.value_weight * self.reward_scale * values.mean()
            (gradient,) = torch.autograd.grad(loss, attacked)
        else:
            gradient = self._gradient_through_clone(clean, attacked, batch["extras"])
        metrics = {"amplitude": changes.detach().square().mean().sqrt().item()}
        if self.config.discriminator:
            realism_loss = self.discriminator.realism_loss(self._centre(attacked))
            (realism,) = torch.autograd.grad(realism_loss, attacked)
            if not self.as_printed:
                # A fixed share of the attack's pull, whatever the scale of the task's rewards.
                share = self.config.realism_weight * min(1.0, 2 * self.progress)
                realism *= share * gradient.norm() / (realism.norm() + 1e-20)
            gradient += realism
            few = slice(max(1, len(clean) // 4))
            loss = self.discriminator.loss(
                self._centre(clean[few]), self._centre(attacked.detach()[few])
            )
            self._step("discriminator", loss, X("LD",0.3))
            metrics["discriminator_loss"] = loss.item()
        self._step("generator", proposal, X("LG",1), gradient)
        return metrics

    def _gradient_through_clone(self, clean: Tensor, attacked: Tensor, extras: Tensor) -> Tensor:
        """Lower Q(s, clone(s')), and move clone(s') away from clone(s)."""
        config, discrete = self.config, self.task.codec.discrete
        outputs = self._clone(clean, attacked, extras)
        free = outputs.detach().requires_grad_()
        direction = torch.zeros_like(free)
        if config.value_weight:
            with torch.no_grad():
                features = self.critic.encoder(self._centre(clean), extras)
            actions = free.softmax(1) if discrete else free.clamp(-1, 1).detach() + free - free.detach()
            value = self.critic.value(features, actions)
            if not discrete: value = value + 0
            g = torch.autograd.grad(value.sum(), free)[0]
            if not discrete:
                g = g * ~((free.abs() > X("OV",1.0)) & (g * free < 0))
            if X("PS",0): g = F.normalize(g,dim=1)
            direction += config.value_weight * _unit(g)
        if config.deviation_weight:
            with torch.no_grad():
                usual = self._clone(clean, clean, extras)
            if discrete:
                closeness = (free.softmax(1) * usual.softmax(1)).sum(1).clamp(max=1-1e-6).neg().log1p().neg()
            else:
                closeness = -(free.clamp(-1, 1) - usual).square()
            direction += config.deviation_weight * _unit(torch.autograd.grad(closeness.sum(), free)[0])
        return torch.autograd.grad(outputs, attacked, direction)[0]

    def _clone(self, clean: Tensor, attacked: Tensor, extras: Tensor) -> Tensor:
        # The perturbation is enlarged, or a small budget would be lost beside the scene.
        gain = X("K",1.0) / self.task.box.reach
        return self.policy(self._centre(clean).add(attacked - clean, alpha=gain), extras)

    def _centre(self, images: Tensor) -> Tensor:
        return (images - self.generator.mean_image) * CONTRAST

    def _step(self, name: str, output: Tensor, rate: float, gradient: Tensor | None = None) -> None:
        optimiser = self.optimisers[name]
        optimiser.set_rate(rate * self.config.learning_rate * (1.05 - self.progress))
        optimiser.zero_grad()
        output.backward(gradient)
        optimiser.step()


def _unit(gradient: Tensor) -> Tensor:
    return gradient / (gradient.norm() + 1e-20)
