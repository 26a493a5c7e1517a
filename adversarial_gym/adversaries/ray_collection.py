"""Real experience from torchrl's collectors on Ray.

It is gathered in pieces of one length, each from its own seed, so it is the same however many
collectors share them out.
"""

import math
from collections.abc import Callable
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn
from torchrl.collectors import Collector

from adversarial_gym.adversaries.collection import Player, Rollout
from adversarial_gym.adversaries.problem import AttackProblem
from adversarial_gym.adversaries.training import TrainingRun
from adversarial_gym.playing.factories import Factory
from adversarial_gym.runtime.errors import AdversarialGymError
from adversarial_gym.runtime.remote import pack, unpack
from adversarial_gym.runtime.seeding import derive_seed, seeded_globals
from adversarial_gym.spaces.target import Target
from adversarial_gym.victims.counting import Counter
from adversarial_gym.victims.policy import Policy

_LONGEST_PIECE = 250
_REMEDY = "Leave out ray_collectors."


class RayCollection:
    def __init__(
        self, factory: Factory, run: TrainingRun, target: Target | None, collectors: int
    ) -> None:
        self._budget, window = run.budget, run.budget.window
        self._length = window // math.ceil(window / _LONGEST_PIECE)
        problem = self._problem = run.problem
        self._chunk = problem.cadence.steps
        self._looks = max(1, self._length // self._chunk)
        parts = factory, problem.policy.victim, problem.threat, problem.epsilon, target
        payload = pack(parts, _REMEDY)
        self._collector: Any = Collector(
            [lambda: unpack(payload)] * collectors,
            nn.Identity(),  # each piece brings its own attack, so there are no weights to sync
            frames_per_batch=self._length,
            backend="ray",
            backend_options={
                "collector_class": _PieceCollector,
                "remote_configs": {"num_cpus": 1},
                "weight_sync_schemes": {},
            },
        )

    def collect(
        self, perturb: Callable[[AttackProblem, Tensor], Tensor], steps: int, seed: int
    ) -> list[Rollout]:
        """As many whole pieces as `steps` pays for."""
        import ray

        pieces = range(steps // (self._looks * self._chunk))
        payload = pack((perturb, self._problem.metric), _REMEDY)
        self._budget.steps.spend(len(pieces) * self._looks * self._chunk)
        self._budget.queries.spend(len(pieces) * self._looks)
        pending = [
            collector.piece.remote(payload, derive_seed(seed, "piece", index))
            for index, collector in zip(pieces, cycle(self._collector.remote_collectors))
        ]
        try:
            return ray.get(pending)
        except ray.exceptions.RayActorError as error:
            raise AdversarialGymError(
                f"A Ray collector died. With run_dir, the same call resumes. {error}"
            ) from error

    def close(self) -> None:
        """Stop the collectors."""
        self._collector.shutdown()


class _PieceCollector(Player):
    """It builds the env and the policy together, because a reset must reach the victim."""

    def __init__(self, load: Callable[[], Any], *, frames_per_batch: int, **unused: Any) -> None:
        torch.set_num_threads(1)
        factory, victim, threat, epsilon, target = load()
        envs, self._length = factory.open(1), frames_per_batch
        problem = AttackProblem(threat, epsilon, Policy(victim, envs.action_space), target)
        super().__init__(envs, problem, Counter("env steps"))

    def piece(self, payload: bytes, seed: int) -> Rollout:
        perturb, self._problem.metric = unpack(payload)
        with seeded_globals(seed):
            return next(self.play(lambda x, _: perturb(self._problem, x), self._length, seed))
