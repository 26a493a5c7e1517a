"""The rows of `Envs` as a torchrl env, in which the victim plays a stated number of steps."""

import math
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Composite, Unbounded
from torchrl.envs import EnvBase

from adversarial_gym.adversaries.problem import AttackProblem
from adversarial_gym.playing.conditions import CLEAN
from adversarial_gym.playing.envs import Transition
from adversarial_gym.playing.outcomes import RETURN, Episode
from adversarial_gym.playing.rollout import finite_reward
from adversarial_gym.runtime.deadline import check_deadline
from adversarial_gym.spaces.batches import stack
from adversarial_gym.spaces.history import History
from adversarial_gym.victims.counting import Counter

_SHORTEST_STRETCH = 16  # of an episode in a rollout, so that a late reward finds its cause
_NEVER = torch.tensor([False])  # torchrl need not restart anything


class LiveRows(EnvBase):
    """Each entry has a row for each live episode. More start when the last of them has ended.

    The first episode plays alone, so it gets as far as it would in a single env. After it, as many
    start together as the steps that are left could take to their ends.
    """

    def __init__(self, envs: Any, problem: AttackProblem, counter: Counter) -> None:
        super().__init__()
        self._envs, self._problem, self._counter = envs, problem, counter
        self._width = envs.count
        if problem.policy.victim.recurrent and problem.policy.victim.get_state is None:
            self._width = 1
        self.observation_spec = Composite(
            clean=Unbounded((-1, *problem.layout.shape), dtype=problem.layout.dtype),
            extras=Unbounded((-1, problem.extras_size), dtype=torch.float64),
        )
        self.action_spec, self.reward_spec = Unbounded((-1, problem.codec.size)), Unbounded((-1, 1))
        self.plan(0, 0, 1, seed=0)

    def plan(self, due: int, most: int, piece: int, seed: int) -> None:
        """Episodes start until `due` steps are taken, and are cut at `most`.

        From here on, a step is a look of the victim, with the whole chunk that follows it.
        """
        cadence = self._problem.cadence
        due, most = cadence.looks_in(due), max(1, most // cadence.steps)
        self._due, self._left, self._piece, self._seed = min(due, most), most, piece, seed
        self._longest = 0
        self.live: list[int] = []

    @property
    def playing(self) -> bool:
        """Whether the plan has steps left."""
        return bool(self.live) or self._due > 0

    def _reset(self, tensordict: Any = None, **options: Any) -> TensorDictBase:
        if self._due <= 0:
            return self._observe([], [])
        length = self._longest or self._due
        deep_enough = self._piece / min(length, _SHORTEST_STRETCH)
        rows = list(range(math.ceil(min(self._width, self._due / length, deep_enough))))
        self._first, self._seed, self._depth = self._seed, self._seed + len(rows), 0
        self._histories = [History(state=self._problem.policy.initial_state()) for _ in rows]
        seeds = [self._first + row for row in rows]
        self._episodes = list(map(Episode, seeds))
        return self._observe(rows, self._envs.reset(rows, seeds, [CLEAN] * len(rows)))

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        rows, actions, problem = self.live, tensordict["action"], self._problem
        episodes = [self._episodes[row] for row in rows]
        before = [(bool(each.success), each.cost or 0.0) for each in episodes]
        steps = problem.execute(self._envs, rows, actions, self._counter, episodes)
        check_deadline()
        self._due, self._left = self._due - len(rows), self._left - len(rows)
        self._depth += 1
        ended = [step.terminated or step.truncated for step in steps]
        if any(ended):
            self._longest = max(self._longest, self._depth)
        # The last rows are cut first, so that the earlier ones can still end.
        affordable = math.ceil(self._left / max(1, self._longest - self._depth))
        going = [index for index, over in enumerate(ended) if not over][:affordable]
        paid = list(map(self._pay, episodes, steps, before))
        rewards, successes = (torch.tensor(each) for each in zip(*paid, strict=True))
        if problem.target is not None:  # a miss pays, so that a lower return achieves the target
            rewards = 1 - problem.target.share(actions)
        seeds = [self._first + row for row in rows]
        outcome = torch.tensor([seeds, [step.terminated for step in steps], ended, successes]).T
        result = self._observe([rows[n] for n in going], [steps[n].observation for n in going])
        return result.set("reward", rewards[:, None]).set("outcome", outcome)

    def _pay(
        self, episode: Episode, step: Transition, before: tuple[bool, float]
    ) -> tuple[float, bool]:
        """This step's part of the metric's score, and whether it brought the first success."""
        had_succeeded, had_cost = before
        metric, reward = self._problem.metric, finite_reward(step.reward)
        succeeds = bool(episode.success) and not had_succeeded
        if metric.function is not None:
            is_over = step.terminated or step.truncated
            reward = metric.score(metric.record(episode)) if is_over else 0.0
        elif metric != RETURN:
            reward = float(succeeds) if metric.is_rate else had_cost - (episode.cost or 0.0)
        return finite_reward(reward), succeeds

    def _observe(self, rows: list[int], observations: list[Any]) -> TensorDictBase:
        problem, self.live = self._problem, rows
        problem.histories = [self._histories[row] for row in rows]
        if rows:
            self.batch = stack(observations)
            clean = problem.layout.read(self.batch, batched=True).cpu()
            extras = torch.stack(list(map(problem.extras, observations)))
        else:
            clean = extras = torch.empty(0)
        return TensorDict(clean=clean, extras=extras, done=_NEVER, terminated=_NEVER)

    def _set_seed(self, seed: int | None) -> None:
        """`plan` takes the seed."""
