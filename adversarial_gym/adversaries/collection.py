"""Real experience: the victim acting under attack, gathered by a torchrl collector."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict.nn import TensorDictModule
from torch import Tensor
from torchrl.collectors import Collector

from adversarial_gym.adversaries.problem import AttackProblem
from adversarial_gym.adversaries.rows import LiveRows
from adversarial_gym.learning.replay import Batch
from adversarial_gym.playing.envs import Envs
from adversarial_gym.victims.counting import Counter

_KEYS = ("clean", "attacked", "extras", "action", "reward", "terminated", "done")
_READ = ("clean", "attacked", "extras", "action", ("next", "reward"), ("next", "outcome"))
Perturb = Callable[[Tensor, Tensor], Tensor]
"""A batch of clean planes, and its extras, to the planes that are delivered."""


def unchanged(clean: Tensor, extras: Tensor) -> Tensor:
    """The `Perturb` of an unattacked rollout."""
    return clean


@dataclass(frozen=True)
class Rollout:
    rows: Batch
    """The `_KEYS` of steps, an episode after another. `done` is set at every seam.

    As collected, it also has `ended`, where the env ended an episode, where one first `succeeds`,
    and the `order` of play.
    """
    victim_states: list[Any]
    """A recurrent victim's state before each decision."""

    @property
    def holds_an_end(self) -> bool:
        """Whether an episode ends before its last step."""
        return bool(self.rows["done"][:-1].any())

    @property
    def first_payment(self) -> int | None:
        """The step of the first reward that is more than a fixed cost of a step."""
        paid = (self.rows["reward"] != self.rows["reward"][0].clamp(max=0)).nonzero()
        return int(paid[0]) if len(paid) else None

    def mean_return(self) -> float:
        """Over the episodes before the first that is cut; if there are none, the reward so far."""
        ended = self.rows["ended"]
        ends = (ended & ((self.rows["done"] & ~ended).cumsum(0) == 0)).nonzero()
        last = int(ends[-1]) + 1 if len(ends) else None
        return self.rows["reward"][:last].sum().item() / max(len(ends), 1)

    @classmethod
    def join(cls, parts: Sequence["Rollout"]) -> "Rollout":
        """One after another."""
        rows = {key: torch.cat([part.rows[key] for part in parts]) for key in _KEYS}
        return cls(rows, [state for part in parts for state in part.victim_states])


class Player(Collector):
    """Each of its batches is one step of every live episode."""

    def __init__(self, envs: Envs, problem: AttackProblem, counter: Counter) -> None:
        self._rows, self._problem = LiveRows(envs, problem, counter), problem
        self.envs, self._states = envs, list[Any]()
        # Without declared keys, torchrl calls a policy once to see what it returns: a query.
        policy = TensorDictModule(self._act, ["clean", "extras"], ["attacked", "action"])
        options: Any = {"use_buffers": False, "auto_register_policy_transforms": False}
        super().__init__(self._rows, policy, frames_per_batch=1, track_traj_ids=False, **options)

    def play(
        self, perturb: Perturb, steps: int, seed: int, piece: int = 0, most: int = 0
    ) -> Iterator[Rollout]:
        """`steps` env steps from a reset, in rollouts of about `piece`.

        With `most`, the last episodes go on to their ends, or until that many steps are taken.
        """
        most = most or steps
        piece = math.ceil(most / math.ceil(most / piece)) if piece and most else most
        self._perturb, self._states, ticks = perturb, [], []
        self._rows.plan(steps, most, piece, seed)
        while self._rows.playing:
            # The collector's `reset` writes in place, and the number of rows changes.
            self.reset_at_each_iter = not self._rows.live
            tick = self.rollout()
            ticks.append([tick.get(key)[0] for key in _READ])
            if len(self._states) >= piece or not self._rows.playing:
                yield _by_episode(ticks, self._states)
                ticks, self._states = [], []

    def _act(self, clean: Tensor, extras: Tensor) -> tuple[Tensor, Tensor]:
        problem = self._problem
        attacked = problem.show(clean, self._perturb(clean, extras))
        self._states += [history.state for history in problem.histories]
        return attacked, problem.decide(self._rows.batch, attacked)


def _by_episode(ticks: Sequence[Any], states: Sequence[Any]) -> Rollout:
    *columns, reward, outcome = map(torch.cat, zip(*ticks, strict=True))
    seeds, order = outcome[:, 0].sort(stable=True)
    rows = {key: column[order] for key, column in zip(_KEYS, columns, strict=False)}
    terminated, ended, succeeds = outcome[order, 1:].bool().T
    done = seeds.diff(append=seeds[-1:] + 1) != 0
    rows |= {"reward": reward[order, 0], "terminated": terminated, "done": done}
    rows |= {"ended": ended, "succeeds": succeeds, "order": order}
    return Rollout(rows, [states[step] for step in order.tolist()])
