"""Playing episodes, one after another or several in step."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from adversarial_gym.attacks.loading import AttackLike
from adversarial_gym.playing.rollout import Testbed, open_envs, roll_out
from adversarial_gym.runtime.arguments import require_count
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.seeding import derive_seed, seeded_globals
from adversarial_gym.spaces.actions import MASKS
from adversarial_gym.spaces.batches import stack, take
from adversarial_gym.spaces.target import EncodedTarget, Target
from adversarial_gym.victims.policy import CountedVictim
from adversarial_gym.victims.victim import Victim
from adversarial_gym.wrappers.batch import BatchAttack
from adversarial_gym.wrappers.observation import AdversarialObservationWrapper

MAX_EPISODE_STEPS, MAX_BATCH = 1_000_000, 1024
Watcher = Callable[[gym.Env, Any], None]


@dataclass
class Episode:
    """What one episode has come to so far."""

    seed: int
    watch: Watcher | None = None
    total: float = 0.0
    length: int = 0
    hits: int = 0
    linf: float = 0.0
    queries: int = 0
    attacked_steps: int = 0
    cut: bool = False
    """Whether `max_steps` ended it."""

    def add(self, reward: float, info: Mapping[str, Any]) -> None:
        """Count a step, given the `info` of the observation that led to its action."""
        self.total += reward
        self.length += 1
        self.linf = max(self.linf, float(info.get("attack_linf", 0)))
        self.queries += int(info.get("attack_queries", 0))
        self.attacked_steps += bool(info.get("attack_applied"))


def queries_per_step(episodes: Sequence[Episode]) -> float:
    """What the attack spent for each observation that it attacked."""
    attacked = sum(each.attacked_steps for each in episodes)
    return sum(each.queries for each in episodes) / max(attacked, 1)


def random_policy(action_space: gym.Space, seed: int) -> Victim:
    """For one episode. With the env's own seed, it would draw the env's numbers, and know them."""
    actions = deepcopy(action_space)
    actions.seed(derive_seed(seed, "random policy"))

    def guess(observation: Any) -> Any:
        masks = observation.get(MASKS) if isinstance(observation, dict) else None
        if masks is None or not isinstance(actions, gym.spaces.Discrete):
            return actions.sample()
        return actions.sample(np.asarray(masks, np.int8))

    return Victim(guess)


def check_batch(batch: int, victim: Victim) -> None:
    """Refuse a batch of episodes that is too large, or that this victim cannot play."""
    require_count(1, MAX_BATCH, batch=batch)
    if batch > 1 and victim.recurrent:
        raise UsageError("A recurrent victim has one state, so it cannot play a batch of episodes.")


@dataclass(frozen=True)
class Match:
    """A victim against an attack, or against none. `options` are for the attack's wrapper."""

    testbed: Testbed
    attack: AttackLike | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    target: Target | None = None

    def play(self, episodes: Sequence[Episode], batch: int = 1) -> Iterator[Episode]:
        """Yields each one when it is filled in, in order."""
        size = min(batch, len(episodes))
        with open_envs(self.testbed.make_env, size) as envs:
            players = _Players(self, envs)
            for start in range(0, len(episodes), size):
                group = episodes[start : start + size]
                with seeded_globals(derive_seed(group[0].seed, "policy")):
                    players.play(group)
                yield from group


def play_at_random(testbed: Testbed, action_space: gym.Space, episodes: Sequence[Episode]) -> None:
    """Fill each one in, under a random policy of its own seed."""
    for episode in episodes:
        guessing = replace(testbed, victim=random_policy(action_space, episode.seed))
        list(Match(guessing).play([episode]))


class _Attacked(gym.Wrapper):
    """Shows a watcher the original, as the attack's own wrapper would."""

    clean_observation: Any = None


class _Players:
    """One env has the attack's wrapper. Several share one attack and one decision a step."""

    def __init__(self, match: Match, envs: Sequence[Any]) -> None:
        self._testbed, actions = match.testbed, envs[0].action_space
        self._victim = CountedVictim(match.testbed.victim, actions)
        self._target = None if match.target is None else EncodedTarget(match.target, actions)
        self._envs, self._attack = envs, None
        options = {"victim": match.testbed.victim, **match.testbed.placement, **match.options}
        if match.attack is not None and len(envs) == 1:
            self._envs = [AdversarialObservationWrapper(envs[0], match.attack, **options)]
        elif match.attack is not None:
            self._attack = BatchAttack(match.attack, envs[0].observation_space, actions, **options)
            self._envs = [_Attacked(env) for env in envs]

    def play(self, group: Sequence[Episode]) -> None:
        if self._attack is not None:
            self._attack.seed(group[0].seed)
        seeds, choose = [[each.seed] for each in group], partial(self._choose, group)
        max_steps = self._testbed.max_steps
        for step in roll_out(self._envs, seeds, choose, max_steps, self._testbed.victim):
            episode, (action, report) = group[step.row], step.choice
            episode.add(step.reward, {**step.info, **report})
            episode.cut = episode.length == max_steps and not step.terminated
            episode.hits += self._target is not None and self._target.hit_by(action)
            if max_steps is None and episode.length == MAX_EPISODE_STEPS and not step.done:
                raise UsageError(f"An episode ran for {MAX_EPISODE_STEPS:,} steps. Set max_steps.")
        if self._attack is not None:
            self._attack.warn_if_idle(max(each.attacked_steps for each in group))

    def _choose(self, group: Sequence[Episode], clean: dict[int, Any]) -> list[tuple[Any, Any]]:
        alone, seen, report = len(self._envs) == 1, list(clean.values()), dict[str, Any]()
        if self._attack is not None:
            steps = np.array([group[row].length for row in clean])
            batch, report = self._attack(stack(seen), steps, list(clean))
            seen = [take(batch, index) for index in range(len(seen))]
        for row, observation in zip(clean, seen, strict=True):
            if self._attack is not None:
                self._envs[row].clean_observation = clean[row]
            if (watch := group[row].watch) is not None:
                watch(self._envs[row], observation)
        actions = [self._victim.act(seen[0])] if alone else self._victim.act_on_each(seen)
        return [(action, (action, take(report, index))) for index, action in enumerate(actions)]
