"""DAgger under attack: the student acts, and the agent labels the clean frames that it reaches."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from adversarial_gym.adversaries.problem import AttackProblem
from adversarial_gym.adversaries.sameness import require_the_same
from adversarial_gym.hardening.learner import Learner, draw_seed
from adversarial_gym.hardening.lessons import Lessons
from adversarial_gym.hardening.student import Student
from adversarial_gym.hardening.threads import two_threads
from adversarial_gym.learning.critics import STEP_KEYS, fit_critics
from adversarial_gym.learning.loop import Metrics, Trainer, average
from adversarial_gym.learning.replay import Batch, Replay
from adversarial_gym.playing.conditions import Condition
from adversarial_gym.playing.engine import Engine
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.run_directory import RunDirectory
from adversarial_gym.runtime.seeding import derive_seed, seeded_globals
from adversarial_gym.spaces.batches import to_tensors

_LESSON = ("image", "extras", "label")
_ROUNDS, _BATCH_SIZE = 40, 64
_AGENT_PLAYS_UNTIL, _CHANGES_START, _FULL_STRENGTH = 0.3, 0.15, 0.55  # shares of the run
_ACTION_NOISE, _RANDOM_CHOICES = 0.1, 0.02
_REPLAY_BYTES, _ROUND_BYTES, _FEWEST_STORED = 4e9, 2.5e8, 2_000
_CRITIC_STEPS, _DISCOUNT = 8_000, 0.95


class HardeningTrainer(Trainer):
    networks: Learner
    replay: Replay

    def __init__(
        self,
        learner: Learner,
        problem: AttackProblem,
        engine: Engine,
        conditions: Callable[[int, float], Condition],
        settings: dict[str, Any],
        folder: RunDirectory,
        identity: dict[str, str],
    ) -> None:
        steps, size = settings["env_steps"], problem.layout.space.low.nbytes
        rounds = max(min(_ROUNDS, steps // 100), math.ceil(steps * size / _ROUND_BYTES))
        super().__init__(folder, settings["seed"], rounds)
        self.networks, self._problem, self._engine = learner, problem, engine
        self._conditions, rows = conditions, settings["batch"]
        self._settings, self._identity = settings, identity
        self._round_steps = max(1, steps // rounds // rows) * rows
        self.total = min(rounds, steps // self._round_steps)
        self.replay = Replay(min(steps, int(_REPLAY_BYTES / size)), folder)
        self._lessons: Lessons | None = None

    @property
    def env_steps(self) -> int:
        """Those of the finished rounds."""
        return self.done * self._round_steps

    def train_round(self) -> Metrics:
        learner, rows = self.networks, self._collect()
        if self.done == 0:
            self._calibrate(rows)
        rows["label"] = learner.label(rows["answer"], rows.get("scores"))
        self.replay.extend({key: rows[key] for key in (*_LESSON, *STEP_KEYS)})
        # Few updates at first, or the student memorises its first few episodes.
        samples = self._settings["samples_per_step"] * self._round_steps
        updates = math.ceil(samples / _BATCH_SIZE * min(1, 8 * (self.done + 1) / self.total))
        with two_threads(learner.temperature.device) as share:
            batches = (self.replay.sample(_BATCH_SIZE, *_LESSON) for _ in range(updates))
            losses = average(
                learner.update(batch, self._strength, (self.done + n / updates) / self.total, share)
                for n, batch in enumerate(batches)
            )
        played = {"env_steps": self.env_steps + self._round_steps, "strength": self._strength}
        return {"round": self.done, **played, "reward": rows["reward"].mean().item(), **losses}

    def describe(self, metrics: Metrics) -> str:
        losses = f"loss {metrics['clean_loss']:.3g} clean, {metrics['changed_loss']:.3g} changed"
        return (
            f"{metrics['env_steps']:,} env steps, reward {metrics['reward']:.3g} a step, {losses}"
        )

    def finish(self) -> Student:
        """With its critics fitted, and with weights that float16 holds exactly."""
        student, device = self.networks.student.half_precision(), self.networks.temperature.device
        end = min(self.env_steps, len(self.replay))
        # The buffer is a ring, and the latest steps end where it would write next.
        positions = torch.arange(self.env_steps - min(end, _CRITIC_STEPS), self.env_steps) % end
        with torch.no_grad():
            batches = (self.replay.take(p, *_LESSON) for p in positions.split(_BATCH_SIZE))
            inputs = (self.networks.inputs(each, slice(0), 0, 0)[:2] for each in batches)
            features = torch.cat([student.features(*each) for each in inputs])
            own_actions = student.codec.executed(student.actor(features) * student.reach)
        steps = {k: each.to(device) for k, each in self.replay.take(positions, *STEP_KEYS).items()}
        with seeded_globals(derive_seed(self.seed, "critics")):
            fit_critics(
                student.critics, features, own_actions, steps, len(positions) // 8, _DISCOUNT
            )
        return student.half_precision()

    def save(self, **more: Any) -> None:
        super().save(identity=self._identity, **more)

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        require_the_same(self.folder, state, self._identity, self._problem)

    @property
    def _strength(self) -> float:
        rise = (self.done / self.total - _CHANGES_START) / (_FULL_STRENGTH - _CHANGES_START)
        return min(1.0, max(0.0, rise))

    def _collect(self) -> Batch:
        if self._lessons is None:
            first_seed = derive_seed(self.seed, "episode", self.done)
            self._lessons = Lessons(
                self._engine,
                first_seed,
                lambda x: self._conditions(x, self._strength),
                self._choose,
            )
        return self._lessons.collect(self._round_steps)

    def _choose(self, seen: Any, labels: Batch) -> tuple[Tensor, Batch]:
        learner, student, codec = self.networks, self.networks.student, self._problem.codec
        answers, extras = labels["answer"], student.extras(to_tensors(seen)).cpu()
        rows = {"image": self._problem.layout.read(seen, batched=True).cpu(), "extras": extras}
        outputs, agents_share = answers, 1 - self.done / self.total / _AGENT_PLAYS_UNTIL
        if agents_share < 1:
            # Every other env is played under the change, to reach the states that it leads to.
            changed, lesson = slice(self.done % 2, None, 2), rows | {"label": answers}
            noticed, known, _ = learner.inputs(lesson, changed, self._strength, draw_seed())
            own = student.outputs(noticed, known).cpu()
            outputs = answers.where(torch.rand(len(answers), 1) < agents_share, own)
        outputs = codec.join(_now_and_then_random, _with_noise, outputs, student.reach.cpu()[None])
        return codec.encode(codec.actions(student.mask(outputs, extras))), rows

    def _calibrate(self, rows: Batch) -> None:
        problem, learner, device = self._problem, self.networks, self.networks.temperature.device
        images = problem.sample_images({"clean": rows["image"]}).to(device)
        extras = rows["extras"].to(device)
        learner.calibrate(images, extras, rows["answer"].to(device), rows.get("scores"))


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


def _with_noise(actions: Tensor, reach: Tensor) -> Tensor:
    return actions + _ACTION_NOISE * reach * torch.randn_like(actions)
