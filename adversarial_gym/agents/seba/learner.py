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
from adversarial_gym.agents.attack_training.task import Task
from adversarial_gym.attacks.generator import CONTRAST, Generator
from adversarial_gym.core.devices import mixed_precision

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
        self.register_buffer("habit", torch.zeros(codec.size))
        self.register_buffer("trust", torch.zeros(3))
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
        self.habit.copy_(rows["action"].mean(0))
        typical = rows["reward"].square().mean().sqrt().item() or 1.0
        self.reward_scale.fill_(typical / (1 - self.config.discount))

    @torch.no_grad()
    def perturbation(self, clean: Tensor) -> Tensor:
        return self.generator(self.task.layout.to_images(clean.to(self.reward_scale.device)))

    def generate(self, clean: Tensor) -> Tensor:
        return self._run(self.generator, self.task.layout.to_images(clean))

    def update_critic(self, batch: Batch) -> Metrics:
        """Eq. 2. The next action is the one that the victim really took, so it costs no query."""
        with torch.no_grad():
            after = self._centre(self.task.layout.to_images(batch["next_image"]))
            future = self._run(self.target_critic, after, batch["next_extras"], batch["next_action"])
            target = batch["reward"] / self.reward_scale + batch["discount"] * future
        now = self._centre(self.task.layout.to_images(batch["image"]))
        loss = 0.5 * F.mse_loss(self._run(self.critic, now, batch["extras"], batch["action"]), target)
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
        with torch.no_grad():
            predicted = torch.sub(*(outputs.softmax(1) if self.task.codec.discrete else outputs).chunk(2))
            observed = torch.sub(*batch["action"].chunk(2))
            self.trust.lerp_(torch.stack([(predicted*observed).mean(), predicted.square().mean(), observed.square().mean()]), .02)
        self.corr=float(self.trust[0]/(self.trust[1]*self.trust[2]+1e-20).sqrt())
        if X("PAIR",0):
            e=((outputs.softmax(1) if self.task.codec.discrete else outputs)-batch["action"]).chunk(2)
            loss=loss+X("PAIR",0)*(e[0]-e[1]).square().mean()
        self._step("policy", loss, X("LP",1))
        return {"policy_loss": loss.item(), "corr": self.corr}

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
            outputs = self._clone(clean, attacked, batch["extras"])
            actions = (outputs / X("T",2)).softmax(1) if self.task.codec.discrete else outputs
            uphill = self._uphill(clean, batch["extras"], actions.detach())
            (gradient,) = torch.autograd.grad(actions, attacked, uphill)
            slopes = (uphill * batch["response"]).sum(1)
            search = _unit(torch.tensordot(slopes, batch["noise"], 1))
        metrics = {"amplitude": changes.detach().square().mean().sqrt().item()}
        if self.config.discriminator:
            realism_loss = self.discriminator.realism_loss(self._centre(attacked))
            (realism,) = torch.autograd.grad(realism_loss, attacked)
            if not self.as_printed:
                # A fixed share of the attack's pull, whatever the scale of the task's rewards.
                share = self.config.realism_weight * min(1.0, 2 * self.progress)
                realism *= share * gradient.norm() / (realism.norm() + 1e-20)
                search += share * X("RS",.3) * _unit(realism.sum(0))
            gradient += realism
            few = slice(max(1, len(clean) // 4))
            loss = self.discriminator.loss(
                self._centre(clean[few]), self._centre(attacked.detach()[few])
            )
            self._step("discriminator", loss, X("LD",0.3))
            metrics["discriminator_loss"] = loss.item()
        if not self.as_printed:
            pattern = self.generator.pattern
            rate = X("PL",.1) * (1.05 - self.progress) * pattern.numel() ** 0.5
            pattern.sub_(search, alpha=rate).clamp_(-X("PC",3), X("PC",3))
        self._step("generator", proposal, X("LG",1)*(1 if self.as_printed else max(0,self.corr)**X("TP",2)), gradient)
        return metrics

    def _uphill(self, clean: Tensor, extras: Tensor, actions: Tensor) -> Tensor:
        """The direction in action space that helps the victim."""
        config, discrete = self.config, self.task.codec.discrete
        direction = torch.zeros_like(actions)
        possible = actions.clamp(-1, 1)
        if config.value_weight:
            with torch.no_grad():
                features = self._run(self.critic.encoder, self._centre(clean), extras)
            free = possible.clone().requires_grad_()
            (slope,) = torch.autograd.grad(self.critic.value(features, free).sum(), free)
            if discrete: slope = slope - slope.mean(1, keepdim=True)
            direction += config.value_weight * _unit(slope)
        if config.deviation_weight:
            with torch.no_grad():
                usual = self._clone(clean, clean, extras)
            towards = usual.softmax(1) + X("M",2)*self.habit - (1+X("M",2)) / usual.shape[1] if discrete else usual - possible
            direction += config.deviation_weight * _unit(towards)
        return direction * ~((actions.abs() > X("OV",1.0)) & (direction * actions < 0))

    def _clone(self, clean: Tensor, attacked: Tensor, extras: Tensor) -> Tensor:
        # The perturbation is enlarged, or a small budget would be lost beside the scene.
        gain = X("K",1.0) / self.task.box.reach
        return self._run(self.policy, self._centre(clean)*X("SC",1)+(attacked - clean)*gain, extras)

    def _run(self, network: nn.Module, *inputs: Tensor) -> Tensor:
        if not X("BF",1): return network(*inputs)
        with mixed_precision(self.reward_scale.device):
            return network(*inputs).float()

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
