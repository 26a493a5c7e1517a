"""DAgger under attack: the student acts, and the agent labels the clean frames that it reaches."""

import math
from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import Any

import torch
from torch import Tensor

from adversarial_gym.adversaries.problem import AttackProblem
from adversarial_gym.adversaries.sameness import require_the_same
from adversarial_gym.hardening.learner import Learner
from adversarial_gym.hardening.natural import ChangingWorld
from adversarial_gym.hardening.student import Student
from adversarial_gym.learning.critics import STEP_KEYS, fit_critics
from adversarial_gym.learning.loop import Metrics, Trainer, average
from adversarial_gym.learning.replay import Batch, Replay, stack_rows
from adversarial_gym.playing.rollout import Step, finite_reward, roll_out
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.run_directory import RunDirectory
from adversarial_gym.runtime.seeding import derive_seed, seeded_globals
from adversarial_gym.spaces.batches import stack, take, to_tensors
from adversarial_gym.victims.access import Access

_LESSON = ("image", "extras", "label")
_ROUNDS, _BATCH_SIZE = 40, 64
_AGENT_PLAYS_UNTIL, _CHANGES_START, _FULL_STRENGTH = 0.3, 0.15, 0.55  # shares of the run
_ACTION_NOISE, _RANDOM_CHOICES = 0.1, 0.02
_REPLAY_BYTES, _ROUND_BYTES, _FEWEST_STORED = 4e9, 2.5e8, 2_000
_CRITIC_STEPS, _DISCOUNT = 8_000, 0.95


class HardeningTrainer(Trainer):
    """Episodes run on from round to round, so that their late states are seen too."""

    networks: Learner
    replay: Replay

    def __init__(
        self,
        learner: Learner,
        problem: AttackProblem,
        worlds: Sequence[ChangingWorld],
        settings: dict[str, Any],
        folder: RunDirectory,
        identity: dict[str, str],
    ) -> None:
        steps, size = settings["env_steps"], problem.layout.space.low.nbytes
        rounds = max(min(_ROUNDS, steps // 100), math.ceil(steps * size / _ROUND_BYTES))
        super().__init__(folder, settings["seed"], rounds)
        self.networks, self._problem, self._worlds = learner, problem, worlds
        self._settings, self._identity = settings, identity
        self._round_steps = max(1, steps // rounds // len(worlds)) * len(worlds)
        self.total = min(rounds, steps // self._round_steps)
        self.replay = Replay(min(steps, int(_REPLAY_BYTES / size)), folder)
        access = problem.counted.victim.access(problem.codec.space)
        self._scored = problem.codec.discrete and Access.SCORES in access
        self._steps: Iterator[Step] | None = None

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
        losses = average(
            learner.update(
                self.replay.sample(_BATCH_SIZE, *_LESSON),
                self._strength,
                (self.done + update / updates) / self.total,
            )
            for update in range(updates)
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
            inputs = (self.networks.inputs(each, slice(0), 0)[:2] for each in batches)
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

    def _first_seed(self, row: int, round_index: int) -> int:
        return derive_seed(self.seed, "episode", row, round_index)

    def _collect(self) -> Batch:
        """One env's steps after another's."""
        for world in self._worlds:
            world.strength = self._strength
        if self._steps is None:
            seeds = [count(self._first_seed(row, self.done)) for row in range(len(self._worlds))]
            self._steps = roll_out(self._worlds, seeds, self._choose, self._settings["max_steps"])
        steps = sorted(islice(self._steps, self._round_steps), key=lambda step: step.row)
        rows = stack_rows(
            [
                step.choice
                | {"reward": finite_reward(step.reward)}
                | {"terminated": step.terminated, "truncated": step.truncated}
                for step in steps
            ]
        )
        each = self._round_steps // len(self._worlds)
        rows["truncated"][each - 1 :: each] = True
        return rows

    @torch.no_grad()
    def _choose(self, observations: dict[int, Any]) -> list[tuple[Any, Any]]:
        learner, problem, size = self.networks, self._problem, len(observations)
        student, codec = learner.student, problem.codec
        clean, seen = (stack([pair[side] for pair in observations.values()]) for side in (0, 1))
        answers = codec.encode_clipped(problem.counted.actions(clean, size))
        extras = student.extras(to_tensors(seen)).cpu()
        rows = {
            "image": problem.layout.read(seen, batched=True),
            "extras": extras,
            "answer": answers,
        }
        if self._scored:
            rows["scores"] = problem.counted.scores(clean, size)
        outputs, agents_share = answers, 1 - self.done / self.total / _AGENT_PLAYS_UNTIL
        if agents_share < 1:
            # Every other env is played under the change, to reach the states that it leads to.
            changed = slice(self.done % 2, None, 2)
            noticed, known, _ = learner.inputs(rows | {"label": answers}, changed, self._strength)
            own = student.outputs(noticed, known).cpu()
            outputs = answers.where(torch.rand(size, 1) < agents_share, own)
        outputs = codec.join(_now_and_then_random, _with_noise, outputs, student.reach.cpu()[None])
        actions = codec.actions(student.mask(outputs, extras))
        rows["action"] = codec.encode(actions)
        return [(codec.decode(rows["action"][row]), take(rows, row)) for row in range(size)]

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
