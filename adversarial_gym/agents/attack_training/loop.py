"""The resumable loop of every trained attack: judge it on the real env, improve it, and again."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor, nn

from adversarial_gym.agents.attack_training.budget import Budget
from adversarial_gym.agents.attack_training.champion import Champion
from adversarial_gym.agents.attack_training.collection import Rollout, collect, unchanged
from adversarial_gym.agents.attack_training.fingerprint import matches_fingerprint, take_fingerprint
from adversarial_gym.agents.attack_training.task import Task
from adversarial_gym.agents.replay import Batch
from adversarial_gym.core.errors import CheckpointError
from adversarial_gym.core.queries import Counter
from adversarial_gym.core.run_directory import RunDirectory
from adversarial_gym.core.seeding import derive_seed, seeded_globals

Metrics = dict[str, float]


@dataclass(frozen=True)
class Workbench:
    env: gym.Env
    """Its steps are counted against `budget`, and so are the queries of `task`."""
    task: Task
    budget: Budget
    run: RunDirectory
    seed: int
    device: torch.device


class Trainer(ABC):
    networks: nn.Module
    """All that is learnt."""
    actor: nn.Module
    """The part that becomes the attack."""
    optimisers: dict[str, Any]

    def __init__(self, bench: Workbench) -> None:
        self.bench = bench
        self._round, self._finished = 0, False
        self._fingerprint: Batch = {}
        self._champion = Champion(clean_return=0.0)

    @abstractmethod
    def calibrate(self, rows: Batch) -> None:
        """See the unattacked rollout of round 0."""

    @abstractmethod
    def attack(self, clean: Tensor, extras: Tensor) -> Tensor:
        """The planes that the finished attack would deliver."""

    @abstractmethod
    def improve(self, index: int, judged: Rollout) -> Metrics:
        """Spend round `index`'s share of the budget."""

    def score(self, rollout: Rollout) -> float:
        """What the attack lowers."""
        return rollout.mean_return()

    def train(self, report: Callable[[float, str], None]) -> Champion:
        run, budget = self.bench.run, self.bench.budget
        if run.has("state"):
            self.restore(run.load("state"))
            self._check_victim()
        while not self._finished:
            with seeded_globals(derive_seed(self.bench.seed, "round", self._round)):
                metrics = self._next_round()
            self.save()
            run.log({"round": self._round - 1, **budget.spent, **metrics})
            note = f"return {metrics['return']:.4g} " if metrics else ""
            report(budget.steps.spent, f"{note}(clean {self._champion.clean_return:.4g})")
        return self._champion

    def save(self, **more: Any) -> None:
        state = {
            "round": self._round,
            "finished": self._finished,
            "networks": self.networks.state_dict(),
            "optimisers": {name: each.state_dict() for name, each in self.optimisers.items()},
            "champion": asdict(self._champion),
            "fingerprint": self._fingerprint,
            "spent": self.bench.budget.spent,
        }
        self.bench.run.save("state", {**state, **more})

    def restore(self, state: dict[str, Any]) -> None:
        budget = self.bench.budget
        self._round, self._finished = state["round"], state["finished"]
        self._champion, self._fingerprint = Champion(**state["champion"]), state["fingerprint"]
        if spent := state.get("spent"):  # the ledger, if there is one, holds at least as much
            for counter, total in zip((budget.steps, budget.queries), spent.values(), strict=True):
                counter.spent = max(counter.spent, total)
        self.networks.load_state_dict(state["networks"])
        for name, optimiser in self.optimisers.items():
            optimiser.load_state_dict(state["optimisers"][name])

    def _next_round(self) -> Metrics:
        budget, index = self.bench.budget, self._round
        self._round += 1
        self._finished = index == budget.rounds or budget.affordable_steps() < 2 * budget.window
        if budget.affordable_steps() < budget.window:
            return {}
        judged = self._judge(index)
        metrics = {"return": self.score(judged)}
        if self._finished:
            return metrics
        if index == 0:
            self._fingerprint = take_fingerprint(self.bench.task, judged.rows)
        return metrics | self.improve(index, judged)

    def _judge(self, index: int) -> Rollout:
        """From starts that it has not trained on, or it would learn them by heart.

        Round 0 is unattacked.
        """
        bench, perturb = self.bench, self.attack if index else unchanged
        seed = derive_seed(bench.seed, "judging", index)
        (rollout,) = collect(bench.env, bench.task, perturb, bench.budget.window, seed)
        if index:
            self._champion.challenge(self.actor, self.score(rollout), index)
        else:
            self._champion = Champion(clean_return=self.score(rollout))
            self.calibrate(rollout.rows)
        return rollout

    def _check_victim(self) -> None:
        task, budget = self.bench.task, self.bench.budget
        if self._finished or not budget.counts_lost_work:  # the check teaches the attack nothing
            task.probe.counter = Counter("victim queries")
        same = not self._fingerprint or matches_fingerprint(task, self._fingerprint)
        task.probe.counter = budget.queries
        if not same:
            raise CheckpointError(
                f"{self.bench.run.path} was trained against another agent: "
                f"{task.probe.victim.name} acts differently on the frames stored there. "
                "Use a new folder."
            )
