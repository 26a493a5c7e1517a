"""DAgger under attack: the student acts, and the agent labels the clean frames that it reaches."""

import copy
import math
from typing import Any

import torch
from torch import Tensor

from adversarial_gym.adversaries.problem import AttackProblem
from adversarial_gym.adversaries.sameness import require_the_same
from adversarial_gym.hardening.checks import Checks
from adversarial_gym.hardening.learner import Learner, Sequences, draw_seed
from adversarial_gym.hardening.lessons import Lessons
from adversarial_gym.hardening.new_network import NewNetwork
from adversarial_gym.hardening.sampling import SEEN, STEPS_TO_AN_EPISODE, Sampler
from adversarial_gym.hardening.threads import two_threads
from adversarial_gym.learning.critics import STEP_KEYS
from adversarial_gym.learning.loop import Metrics, Trainer, average
from adversarial_gym.learning.replay import Batch, Replay
from adversarial_gym.playing.engine import Engine
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.run_directory import RunDirectory
from adversarial_gym.runtime.seeding import derive_seed
from adversarial_gym.spaces.actions import MASKS

_ROUNDS = 40  # of the first plan
_CHECKS = 8  # at most, in a plan
_STEPS_BETWEEN_CHECKS = 1_000  # at least
_AGENT_PLAYS_UNTIL = 0.3  # a share of the plan
_ACTION_NOISE = 0.05  # of the range of the agent's actions
_RANDOM_CHOICES = 0.02
_REPLAY_BYTES, _ROUND_BYTES, _FEWEST_STORED = 4e9, 2.5e8, 2_000


class HardeningTrainer(Trainer):
    """The changes rise and the learning rate falls over a plan of `total` rounds.

    A check that leaves nothing to gain cuts the plan short. One that still gains at its end
    doubles it.
    """

    networks: Learner
    replay: Replay

    def __init__(
        self,
        learner: Learner,
        problem: AttackProblem,
        engine: Engine,
        checks: Checks,
        settings: dict[str, Any],
        folder: RunDirectory,
        identity: dict[str, str],
    ) -> None:
        steps, most, rows = settings["planned_steps"], settings["env_steps"], settings["batch"]
        size = problem.layout.space.low.nbytes + 8 * problem.extras_size
        rounds = max(min(_ROUNDS, steps // 100), math.ceil(steps * size / _ROUND_BYTES))
        self._round_steps = max(1, steps // rounds // rows) * rows
        super().__init__(folder, settings["seed"], min(rounds, steps // self._round_steps))
        self._planned, self._most = self.total, self.total * (most // steps)
        self.networks, self._problem, self._engine, self.checks = learner, problem, engine, checks
        self._settings, self._identity = settings, identity
        self.replay = Replay(min(most, int(_REPLAY_BYTES / size)), folder)
        self._sampler = Sampler(self.replay, engine.testbed.victim, learner.batch_size)
        self._lessons: Lessons | None = None
        self._began, self._noise = 0, torch.zeros(learner.codec.size)
        self._aims = torch.zeros(0)
        self._best: dict[str, Tensor] = {}

    @property
    def env_steps(self) -> int:
        """Those of the finished rounds."""
        return self.done * self._round_steps

    def train_round(self) -> Metrics:
        learner, rows = self.networks, self._collect()
        if self.done == 0:
            learner.calibrate(rows)
        self._noise = _ACTION_NOISE * (rows["answer"].amax(0) - rows["answer"].amin(0))
        rows["label"] = learner.label(rows["answer"], rows.get("scores"))
        rows["place"] += self._began * STEPS_TO_AN_EPISODE**2
        stored = (*SEEN, "label", *STEP_KEYS, *["place"] * self._sampler.needs_order)
        self.replay.extend({key: rows[key] for key in stored})
        self._sampler.refresh()
        played = {"env_steps": self.env_steps + self._round_steps, "strength": self._strength}
        played["reward"] = rows["reward"].mean().item()
        return {"round": self.done, **played, **self._learn(), **self._check()}

    def describe(self, metrics: Metrics) -> str:
        losses = f"loss {metrics['clean_loss']:.3g} clean, {metrics['changed_loss']:.3g} changed"
        return (
            f"{metrics['env_steps']:,} env steps, reward {metrics['reward']:.3g} a step, {losses}"
        )

    def keep_the_best(self) -> None:
        """Of the students that were checked."""
        if self._best:
            self.networks.load_state_dict(self._best)

    def save(self, **more: Any) -> None:
        progress = {"total": self.total, "checks": self.checks.state, "best": self._best}
        super().save(identity=self._identity, **progress, **more)

    def restore(self, state: dict[str, Any]) -> None:
        require_the_same(self.folder, state, self._identity, self._problem)
        super().restore(state)
        self.total, self._best = state.get("total", self.total), state.get("best", {})
        self.checks.state = state.get("checks", self.checks.state)

    @property
    def _strength(self) -> float:
        start, end = self.networks.ramp
        return min(1.0, max(0.0, (self.done / self.total - start) / (end - start)))

    def _learn(self) -> Metrics:
        # Few updates at first, or the student memorises its first few episodes.
        samples = self._settings["samples_per_step"] * self._round_steps
        samples *= min(1, 8 * (self.done + 1) / self._planned)
        learner, used, losses = self.networks, 0, []
        # A user's own code need not be safe in threads.
        with two_threads(learner.reach.is_cpu and isinstance(learner, NewNetwork)) as share:
            while used < samples:
                batch, progress = next(self._sampler.batches), self.done + used / samples
                losses.append(learner.update(batch, self._strength, progress / self.total, share))
                used += batch["counts"].numel()
        return average(losses)

    def _check(self) -> Metrics:
        """It needs the envs, so it waits until their episodes have been seen to the end."""
        assert self._lessons is not None
        checks, done, ended = self.checks, self.done + 1, self._lessons.ended
        rounds, is_first = done - self._began, not checks.state["checks"]
        if done == self.total:
            if is_first and done == self._most:  # there is nothing to choose
                return {}
        elif (
            rounds < max(self.total / _CHECKS, _STEPS_BETWEEN_CHECKS / self._round_steps)
            or 2 * (self.total - done) < rounds
            or ended < self._settings["batch"]
            or not checks.are_affordable(ended)
        ):
            return {}
        found = checks.run(self.networks.victim(), done * self._round_steps, ended)
        self._lessons = None
        if checks.latest_is_best:
            self._best = copy.deepcopy(self.networks.state_dict())
        if checks.is_done:
            self.total = min(self.total, done + rounds)
        elif done == self.total and (done < self._planned or checks.is_improving):
            self.total = min(self._most, max(self._planned, 2 * done))
        return found

    def _collect(self) -> Batch:
        if self._lessons is None:
            first_seed, self._began = derive_seed(self.seed, "episode", self.done), self.done
            self._lessons = Lessons(
                self._engine,
                first_seed,
                lambda seed: self.networks.changes.conditions(seed, self._strength),
                self._read,
                self._choose,
            )
        self._aims = self._draw_aims()
        return self._lessons.collect(self._round_steps)

    def _draw_aims(self) -> Tensor:
        """An extreme action for each env, to be pushed towards for a whole round.

        Mistakes that all point one way lead to states that unaimed ones, which cancel, never reach.
        """
        codec, reach = self.networks.codec, self.networks.reach.cpu()
        noise = torch.randn(self._settings["batch"], codec.single.size).repeat(1, codec.steps)
        return codec.executed(codec.join(torch.clone, torch.sign, noise)) * reach

    def _read(self, seen: Any) -> Batch:
        planes = self._problem.layout.read(seen, batched=True)
        return {"image": planes.cpu(), "extras": self.networks.extras(seen).cpu()}

    def _choose(self, look: Sequences) -> Tensor:
        learner, codec, answers = self.networks, self.networks.codec, look["label"][:, 0]
        outputs, agents_share = answers, 1 - self.done / self.total / _AGENT_PLAYS_UNTIL
        if agents_share < 1 or "history" in look:
            # Every other env is played under the change, to reach the states that it leads to.
            changed = ((look["env"] + self.done) % 2 == 0).nonzero()[:, 0].tolist()
            aimed = look | {"aim": self._aims[look["env"] % len(self._aims), None]}
            inputs = learner.inputs(aimed, changed, self._strength, draw_seed())
            own = learner.advance(inputs, look)[:, 0].cpu()
            outputs = answers.where(torch.rand(len(answers), 1) < agents_share, own)
        explored = codec.join(_now_and_then_random, _with_noise, outputs, self._noise[None])
        if codec.discrete and MASKS in look and look[MASKS].shape == explored.shape:
            explored = explored.masked_fill(look[MASKS] == 0, -torch.inf)
        return codec.encode(codec.actions(explored))


def refuse_large_images(size: int) -> None:
    """`size` is an observation's bytes."""
    if size * _FEWEST_STORED > _REPLAY_BYTES:
        raise UsageError(
            f"Hardening takes images of up to {_REPLAY_BYTES / _FEWEST_STORED / 1e6:g} MB, and "
            f"these have {size / 1e6:.3g}. Resize them, for instance with "
            "gymnasium.wrappers.ResizeObservation."
        )


def _now_and_then_random(scores: Tensor, _: Tensor) -> Tensor:
    return scores.where(torch.rand(len(scores), 1) > _RANDOM_CHOICES, torch.rand_like(scores))


def _with_noise(actions: Tensor, noise: Tensor) -> Tensor:
    return actions + noise * torch.randn_like(actions)
