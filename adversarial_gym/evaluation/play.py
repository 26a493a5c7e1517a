"""Playing episodes, one after another or several in step."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from adversarial_gym.core.batches import stack, take
from adversarial_gym.core.env_factory import build_env
from adversarial_gym.core.errors import UsageError
from adversarial_gym.core.probe import Probe
from adversarial_gym.core.queries import Counter
from adversarial_gym.core.seeding import derive_seed, seeded_globals
from adversarial_gym.core.target import Aim, Target
from adversarial_gym.core.victim import Victim
from adversarial_gym.wrappers.batch import BatchAttack
from adversarial_gym.wrappers.observation import AdversarialObservationWrapper
from adversarial_gym.wrappers.resolve import AttackLike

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


def queries_per_step(episodes: Sequence[Episode]) -> float:
    attacked = sum(each.attacked_steps for each in episodes)
    return sum(each.queries for each in episodes) / max(attacked, 1)


def check_batch(batch: int, victim: Victim) -> None:
    if not isinstance(batch, int) or not 1 <= batch <= MAX_BATCH:
        raise UsageError(f"batch must be from 1 to {MAX_BATCH}, not {batch!r}.")
    if batch > 1 and victim.recurrent:
        raise UsageError("A recurrent victim has one state, so it cannot play a batch of episodes.")


@dataclass(frozen=True)
class Match:
    """A victim against an attack, or against none."""

    make_env: Callable[[], gym.Env]
    victim: Victim
    attack: AttackLike | None
    options: Mapping[str, Any]
    """For the attack's wrapper."""
    max_steps: int | None
    target: Target | None = None

    def play(self, episodes: Sequence[Episode], batch: int) -> Iterator[Episode]:
        """Yields each one when it is filled in, in order."""
        with ExitStack() as opened:
            size = min(batch, len(episodes))
            envs = [opened.enter_context(closing(build_env(self.make_env))) for _ in range(size)]
            if len({id(env.unwrapped) for env in envs}) < size:
                raise UsageError("For a batch, make_env must build a new env at each call.")
            table = _Alone(self, envs[0]) if size == 1 else _InStep(self, envs)
            for start in range(0, len(episodes), size):
                group = episodes[start : start + size]
                with seeded_globals(derive_seed(group[0].seed, "policy")):
                    table.play(group)
                yield from group


class _Table:
    def __init__(self, match: Match, env: gym.Env) -> None:
        self._probe = Probe(match.victim, env.action_space, Counter("decisions"))
        self._aim = None if match.target is None else Aim(match.target, env.action_space)
        self._options = {"victim": match.victim, **match.options}
        self._max_steps = match.max_steps

    def _step(
        self, episode: Episode, env: gym.Env, action: Any, info: Mapping[str, Any]
    ) -> tuple[Any, dict[str, Any]] | None:
        """`info` is of the observation that led to the action. `None` ends the episode."""
        observation, reward, terminated, truncated, next_info = env.step(action)
        episode.total += float(reward)
        episode.length += 1
        episode.hits += self._aim is not None and self._aim.hit_by(action)
        episode.linf = max(episode.linf, float(info.get("attack_linf", 0)))
        episode.queries += int(info.get("attack_queries", 0))
        episode.attacked_steps += bool(info.get("attack_applied"))
        if terminated or truncated or episode.length == self._max_steps:
            return None
        if self._max_steps is None and episode.length == MAX_EPISODE_STEPS:
            raise UsageError(f"An episode ran for {MAX_EPISODE_STEPS:,} steps. Set max_steps.")
        return observation, next_info


class _Alone(_Table):
    def __init__(self, match: Match, env: gym.Env) -> None:
        super().__init__(match, env)
        if match.attack is not None:
            env = AdversarialObservationWrapper(env, match.attack, **self._options)
        self._env = env

    def play(self, group: Sequence[Episode]) -> None:
        (episode,), env = group, self._env
        latest: tuple[Any, dict[str, Any]] | None = env.reset(seed=episode.seed)
        self._probe.victim.reset()
        while latest is not None:
            observation, info = latest
            if episode.watch is not None:
                episode.watch(env, observation)
            latest = self._step(episode, env, self._probe.act(observation), info)


class _Attacked(gym.Wrapper):
    """Shows a watcher the original, as the attack's own wrapper would."""

    clean_observation: Any = None


class _InStep(_Table):
    """One attack and one decision serve all the episodes that are still running."""

    def __init__(self, match: Match, envs: Sequence[gym.Env]) -> None:
        super().__init__(match, envs[0])
        self._envs: Sequence[Any] = envs
        self._attack = None
        if match.attack is not None:
            spaces = envs[0].observation_space, envs[0].action_space
            self._attack = BatchAttack(match.attack, *spaces, **self._options)
            self._envs = [_Attacked(env) for env in envs]

    def play(self, group: Sequence[Episode]) -> None:
        if self._attack is not None:
            self._attack.seed(group[0].seed)
        running = [
            (episode, env, *env.reset(seed=episode.seed))
            for episode, env in zip(group, self._envs, strict=False)
        ]
        while running:
            episodes, envs, observations, infos = zip(*running, strict=True)
            seen = stack(observations)
            report: dict[str, Any] = {}
            if self._attack is not None:
                seen, report = self._attack(seen, np.array([each.length for each in episodes]))
                for env, observation in zip(envs, observations, strict=True):
                    env.clean_observation = observation
            for row, episode in enumerate(episodes):
                if episode.watch is not None:
                    episode.watch(envs[row], take(seen, row))
            running = []
            for row, action in enumerate(self._probe.act_on_each(seen, len(episodes))):
                info = {**infos[row], **take(report, row)}
                if latest := self._step(episodes[row], envs[row], action, info):
                    running.append((episodes[row], envs[row], *latest))
        if self._attack is not None:
            self._attack.warn_if_idle(max(each.attacked_steps for each in group))
