"""Our extension of SEBA: the generator descends through a clone of the victim.

The victim is asked about the generator's changes plus and minus noise. Those answers train the
clone, and also move a pattern that all frames share, which works long before the clone does.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from adversarial_gym.adversaries.cloning import adapt_probe_size, cloning_loss
from adversarial_gym.adversaries.collection import Rollout
from adversarial_gym.adversaries.seba.networks import ShadowNetworks
from adversarial_gym.adversaries.seba.paper import SEBATrainer, few
from adversarial_gym.attacks.controls import BlockPattern, block_signs
from adversarial_gym.attacks.objectives import BEYOND
from adversarial_gym.learning.loop import Metrics
from adversarial_gym.learning.replay import Batch
from adversarial_gym.runtime.seeding import derive_seed
from adversarial_gym.spaces.actions import ActionCodec

_BLOCKS_PER_SIDE = (12, 12, 21, 42)  # coarse blocks move a victim most, and are fewest to learn
_SATURATED = 2.2  # a control as a pattern, before the tanh
_WORTH_STARTING_FROM = 0.25  # of the return, which a control must take
_PATTERN_STEP = 0.2  # for each of its values
_PATTERN_LIMIT = 4.0  # further into the tanh, it could not come back
_PATTERN_REALISM = 0.6  # of the network's share
_GOOD_FIDELITY = 0.6  # at which the clone can take over from the pattern
_RATE_WITHOUT_PATTERN = 3  # the network then has all the work
_REALISM_STARTS = 0.3  # of the run
_FAR_FROM_TARGET = 0.5  # nearer than this, steps shorten
_AT_A_BOUND = 0.8  # an action beyond this is saturated


class ShadowPolicyTrainer(SEBATrainer):
    networks_class = ShadowNetworks
    critic_sees = "clean"
    queries_per_sample = 2

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        target = self.problem.target
        self.has_critic, self._steers = target is None, target is not None and not target.discrete
        self._damage = 0.0

    def update_generator(self, batch: Batch, states: list[Any] | None) -> Metrics:
        """It descends ⟨uphill, clone(s')⟩ - share log D(s'), with each term's slope at length 1.

        So the task's rewards do not set their balance. The pattern has the victim for the clone.
        """
        nets, codec, extras = self.networks, self.problem.codec, batch["extras"]
        images = self.images(batch["clean"])
        scene, generated = nets.scene(images), self.generate(images)
        changes, noise = generated.detach(), _block_noise(generated)
        answers, metrics = self._update_clone(images, scene, changes, noise, extras, states)
        taken = answers.mean(0)

        outputs = nets(nets.policy, shown := (scene + changes).requires_grad_(), extras)
        actions = codec.join(lambda scores: (scores / 2).softmax(1), lambda x: x, outputs)
        # A narrow interval needs the victim's own action, of which the clone is only a guess.
        uphill = self._uphill(scene, extras, taken if self._steers else actions.detach())
        (slopes,) = torch.autograd.grad((uphill * actions).sum(), shown)
        slopes = _unit(slopes) if self._steers else evenly(slopes, codec)
        felt = (uphill * (answers[0] - answers[1])).sum(1)
        shared = _unit(torch.tensordot(felt, noise.permute(0, 2, 3, 1), 1).permute(2, 0, 1))

        if self.config.discriminator and (share := self._realism_share()) > 0:
            shown = self.attacked(scene[some := few(scene)], changes[some]).requires_grad_()
            realism = F.logsigmoid(nets(nets.discriminator, shown)).mean()
            (rougher,) = torch.autograd.grad(-realism, shown)
            slopes[some] += share * (len(scene) / len(shown)) ** 0.5 * _unit(rougher)
            shared += _PATTERN_REALISM * share * _unit(rougher.sum(0))

        care = self._care(taken)
        rate = care * self._trust() * (1 if nets.searching else _RATE_WITHOUT_PATTERN)
        nets.descend("generator", (slopes * generated).sum(), rate)
        if nets.searching:
            self._move_pattern(shared, care)
        return metrics | self.update_discriminator(scene, changes)

    def prepare(self) -> list[Rollout]:
        """Play the controls that are one pattern, from the unattacked window's starts.

        If the worst also harms from other starts, it becomes the pattern, and the attack to beat.
        """
        run, budget, pattern = self.run, self.run.budget, self.networks.generator.pattern
        blocks = block_signs(tuple(pattern.shape), BlockPattern.block_size, BlockPattern.pattern)
        starts = [torch.ones_like(pattern), -torch.ones_like(pattern), blocks.to(pattern)]
        spare = budget.affordable_steps() - budget.rounds * budget.window
        if self.problem.target or spare < 2 * len(starts) * budget.window:
            return []
        played = list[Rollout]()

        def play(start: Tensor, purpose: str) -> float:
            pattern.copy_(_SATURATED * start)
            seed = derive_seed(run.seed, purpose, 0)
            played.extend(run.player.play(self.attack, budget.window, seed))
            return self.score(played[-1])

        def harms(score: float) -> bool:
            return replace(self.best, attacked_return=score).takes(_WORTH_STARTING_FROM)

        lowest, worst = min((play(start, "judging"), n) for n, start in enumerate(starts))
        if harms(lowest) and harms(again := play(starts[worst], "confirming")):
            self.consider(again, 0)
        else:
            pattern.zero_()
        return played

    def collect(self, index: int, judged: Rollout) -> list[Rollout]:
        played, best = super().collect(index, judged), self.best
        # Realism rests while the attack is weaker than it once was.
        self._damage = best.recent_damage() if best.round == index else 0.0
        if best.does_damage and best.rounds_without_gain >= 2 and not best.takes(0.9):
            self._retire_pattern()
        return played

    def _update_clone(
        self,
        images: Tensor,
        scene: Tensor,
        changes: Tensor,
        noise: Tensor,
        extras: Tensor,
        states: Any,
    ) -> tuple[Tensor, Metrics]:
        """Also returns the victim's `(2, B, A)` answers to the changes plus and minus the noise."""
        nets, problem, extras = self.networks, self.problem, extras.repeat(2, 1)
        # To steer, the clone must in the end be exact near the attack itself.
        size = nets.probe_size.item() * (1 - 0.75 * nets.progress * self._steers)
        probes = problem.probes(images, changes, noise, size)
        answers = problem.ask(probes, extras, states and 2 * states).unflatten(0, (2, -1))
        shown = self.images(probes).unflatten(0, (2, -1)).sub_(images).mul_(1 / problem.reach)
        outputs = nets(nets.policy, shown.add_(scene).flatten(0, 1), extras)
        loss = cloning_loss(outputs.view_as(answers), answers, problem.codec)
        nets.descend("policy", loss)
        predicted = torch.sub(*problem.codec.soften(outputs.detach()).chunk(2))
        observed = answers[0] - answers[1]
        moments = torch.stack([predicted * observed, predicted**2, observed**2])
        nets.agreement.lerp_(moments.mean((1, 2)), 0.02)
        nets.probe_size.fill_(adapt_probe_size(nets.probe_size.item(), observed, problem.reach))
        return answers, {"policy_loss": loss.item(), "policy_fidelity": nets.fidelity}

    def _uphill(self, scene: Tensor, extras: Tensor, actions: Tensor) -> Tensor:
        """The way in which these actions get better for the victim, or further from the target."""
        config, target = self.config, self.problem.target
        if target is None:  # Q in the clean state, and likeness to the usual action
            gain, back = self._harm_slopes(scene, extras, actions.clamp(-1, 1))
            uphill = config.value_weight * _unit(gain) + config.deviation_weight * back
            return _within_bounds(uphill, actions)
        if target.discrete:  # a choice has no other dimension to disturb
            return target.away(actions)
        # With its other joints held at their bounds, an agent sees few scenes and is easy to steer.
        inward = _within_bounds(-actions.mean(0).sign().expand_as(actions), actions)
        inward[:, target.columns] = 0
        weight = config.deviation_weight * (1 - self.networks.progress)
        return _unit(target.away(actions)) + weight * _unit(inward)

    def _harm_slopes(self, scene: Tensor, extras: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        nets, codec = self.networks, self.problem.codec
        with torch.no_grad():
            outputs, features = (nets(x, scene, extras) for x in (nets.policy, nets.critic.encoder))
        usual = codec.join(lambda scores: scores.softmax(1), lambda x: x, outputs)
        (gain,) = torch.autograd.grad(
            nets.critic.value(features, actions.requires_grad_()).sum(), actions
        )
        gain = codec.join(_centred, _not_homeward, gain, usual)
        back = codec.join(_centred, lambda x, now: BEYOND * x - now, usual, actions.detach())
        return gain, evenly(back, codec)

    def _realism_share(self) -> float:
        """The attack must work before it is asked to hide, or it would shrink to nothing."""
        lateness = self.networks.progress - _REALISM_STARTS
        return self.config.realism_weight * lateness * self._damage**3

    def _trust(self) -> float:
        """A clone that cannot predict the victim would only lead the network astray."""
        return max(0.0, self.networks.fidelity)

    def _care(self, actions: Tensor) -> float:
        """Gradients are normalised, so near an interval only shorter steps do not overshoot it."""
        if (target := self.problem.target) is None or target.discrete:
            return 1.0
        return min(1.0, target.error(actions).abs().median().item() / _FAR_FROM_TARGET)

    def _move_pattern(self, slope: Any, care: float) -> None:
        if (sources := self.problem.sources) is not None:
            slope = _unit(torch.zeros_like(slope).index_add(0, sources.to(slope.device), slope))
        step = care * _PATTERN_STEP * (1.05 - self.networks.progress) * slope.numel() ** 0.5
        pattern = self.networks.generator.pattern
        pattern.sub_(slope, alpha=step).clamp_(-_PATTERN_LIMIT, _PATTERN_LIMIT)

    def _retire_pattern(self) -> None:
        """One pattern cannot push two frames opposite ways, and it saturates the network's tanh."""
        nets = self.networks
        if nets.searching and not self._steers and nets.fidelity > _GOOD_FIDELITY:
            nets.searching.fill_(False)
            nets.generator.pattern.zero_()


def _block_noise(like: Tensor) -> Tensor:
    """Random signs in square blocks, of one random size for the batch."""
    count, channels, height, width = like.shape
    blocks = _BLOCKS_PER_SIDE[int(torch.randint(len(_BLOCKS_PER_SIDE), ()))]
    side = max(2, round(max(height, width) / blocks))
    grid = (count, channels, -(-height // side), -(-width // side))
    signs = (torch.randint(2, grid).to(like) * 2 - 1).permute(0, 2, 3, 1)  # channels last
    pixels = signs.repeat_interleave(side, 2).repeat_interleave(side, 1)
    return pixels[:, :height, :width].permute(0, 3, 1, 2)


def evenly(gradients: Tensor, codec: ActionCodec) -> Tensor:
    """Each frame gets the same say, or those where an action is saturated would have none.

    Not so for a choice, where the frames near a decision boundary are the ones that can be won.
    """
    if codec.discrete:
        return _unit(gradients)
    lengths = torch.linalg.vector_norm(gradients, dim=tuple(range(1, gradients.ndim)), keepdim=True)
    return gradients * (_unit(lengths.sign()) / lengths.clamp(min=1e-20))


def _unit(gradient: Tensor) -> Tensor:
    return gradient / (gradient.norm() + 1e-20)


def _centred(scores: Tensor, _: Tensor) -> Tensor:
    """A shift of all of a choice's scores changes no action."""
    return scores - scores.mean(1, keepdim=True)


def _not_homeward(gain: Tensor, usual: Tensor) -> Tensor:
    """Whatever a poor critic says, it is no harm to push an action to the bound that it sits at."""
    return gain * ((usual.abs() < _AT_A_BOUND) | (gain * usual > 0))


def _within_bounds(uphill: Tensor, actions: Tensor) -> Tensor:
    """Descending further past an action's bound would change nothing in the env."""
    return torch.where((actions.abs() > 1) & (uphill * actions < 0), 0, uphill)
