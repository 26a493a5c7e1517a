"""How a resumed training knows that its victim and its env are still the same."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adversarial_gym.adversaries.problem import AttackProblem
from adversarial_gym.learning.replay import Batch
from adversarial_gym.playing.rollout import roll_out
from adversarial_gym.runtime.seeding import seeded_globals
from adversarial_gym.victims.inspection import object_graph
from adversarial_gym.victims.victim import Victim

_FRAMES, _REPEATS, _REPLAYED_STEPS = 16, 4, 32
_TOLERANCE = 0.01  # another CPU or device rounds differently
_TIMESTAMP = 1e8


def take_fingerprint(problem: AttackProblem, rows: Batch, env_digest: str) -> dict[str, Any]:
    """The victim's weights and a few of its answers, and the opening of round 0's episode."""
    ends = rows["done"].nonzero()
    opening = slice(min(_REPLAYED_STEPS, int(ends[0]) + 1 if len(ends) else len(rows["done"])))
    trace = _trace(problem, rows["clean"][opening], rows["reward"][opening])
    found: dict[str, Any] = {"moves": rows["action"][opening], "trace": trace, "env": env_digest}
    victim = problem.counted.victim
    victim.reset()
    before = _numbers(victim)
    if problem.counted.counter.remaining >= _FRAMES and victim.access(problem.codec.space):
        chosen = torch.linspace(0, len(rows["clean"]) - 1, _FRAMES).long()
        clean = rows["clean"][chosen]
        # Two good agents may well agree on clean frames, but hardly on noisy ones too.
        noise = torch.randn(clean.shape) * (torch.arange(_FRAMES) % 2)[:, None, None, None]
        found |= {"attacked": problem.deliver(clean, noise), "extras": rows["extras"][chosen]}
        found["action"] = _answers(problem, found)
    # What changes as it answers is a memory or a statistic.
    stable = {path: each for path, each in _numbers(victim).items() if before.get(path) == each}
    return {**found, "numbers": stable}


def find_difference(
    problem: AttackProblem,
    env: gym.Env,
    fingerprint: dict[str, Any],
    env_digest: str,
    seed: int,
    affordable_steps: Callable[[], int],
) -> str | None:
    """What has changed, if anything. `seed` is the opening's. Format 1 stored only answers."""
    victim = problem.counted.victim
    victim.reset()
    now, then = _numbers(victim), fingerprint.get("numbers", {})
    if any(now.get(path, each) != each for path, each in then.items()):
        return f"against another agent: the weights of {victim.name} have changed"
    if "action" in fingerprint and not _answers_match(problem, fingerprint):
        return f"against another agent: {victim.name} acts differently on the frames stored there"
    if fingerprint.get("env", env_digest) == env_digest or affordable_steps() < 2 * len(
        fingerprint["moves"]
    ):
        return None
    replay = partial(_replay, problem, env, fingerprint["moves"], seed)
    # An env that cannot repeat itself shows nothing either way.
    if not _close(first := replay(), fingerprint["trace"]) and _close(first, replay()):
        return "in another env: the same seed and actions now give other frames or rewards"
    return None


def _answers_match(problem: AttackProblem, fingerprint: Batch) -> bool:
    """Whether the victim answers those frames as it did, allowing for a stochastic one."""
    if problem.counted.counter.remaining < _FRAMES * _REPEATS:
        return True  # nothing is left to learn from this victim either
    stored, first = fingerprint["action"], _answers(problem, fingerprint)
    if (first - stored).abs().max() <= _TOLERANCE:
        return True
    answers = torch.stack([first, *(_answers(problem, fingerprint) for _ in range(_REPEATS - 1))])
    spread = answers.std(0)
    if spread.max() <= _TOLERANCE:
        return False
    # It samples from a generator of its own, so most answers can only be plausible, not equal.
    plausible = ((stored - answers.mean(0)).abs() <= 5 * spread + _TOLERANCE).all(1)
    return bool(plausible.float().mean() >= 0.4)


def _answers(problem: AttackProblem, frames: Batch) -> torch.Tensor:
    with seeded_globals(0):
        problem.counted.victim.reset()
        return problem.ask(frames["attacked"], frames["extras"])


def digest_env(env: gym.Env, observation: Any) -> str:
    """Of its code, its values and a first frame. Only if it differs are env steps spent."""
    digests = object_graph.digests(object_graph.walk([env, observation]))
    return object_graph.digest(list(digests.items()))


def _numbers(victim: Victim) -> dict[str, str]:
    """Its weights, and the arrays and fractions that the user's own code holds.

    Whole numbers and text are too often ids, counts and paths, and a library's objects hold
    buffers that a reloaded agent lacks.
    """
    values = {path: slot.get() for path, slot in object_graph.walk(victim).items()}

    def counts(path: tuple[Any, ...], value: Any) -> bool:
        numeric = isinstance(value, Tensor | np.ndarray) or (
            type(value) is float and value < _TIMESTAMP
        )
        holders = (values[path[:depth]] for depth in range(1, len(path)))
        return isinstance(value, nn.Parameter) or (numeric and all(map(_is_the_agents, holders)))

    return {
        object_graph.digest(str(path)): object_graph.digest(value)
        for path, value in values.items()
        if counts(path, value)
    }


def _is_the_agents(holder: Any) -> bool:
    module = type(holder).__module__
    plain = module in ("builtins", "functools") or isinstance(holder, nn.Module | OrderedDict)
    own = object_graph.is_users(module) or module.startswith("adversarial_gym")
    return plain or (own and not isinstance(holder, gym.Env))


def _replay(problem: AttackProblem, env: gym.Env, moves: Tensor, seed: int) -> Tensor:
    planes, actions = list[Tensor](), map(problem.codec.decode, moves)

    def choose(observations: dict[int, Any]) -> list[tuple[Any, Any]]:
        planes.append(problem.layout.read(observations[0]))
        return [(next(actions), None)]

    rewards = [step.reward for step in roll_out([env], [[seed]], choose, len(moves))]
    return _trace(problem, torch.cat(planes), torch.tensor(rewards))


def _trace(problem: AttackProblem, planes: Tensor, rewards: Tensor) -> Tensor:
    """For each step, a thumbnail, where a level is 0.04, and the reward."""
    thumbnails = F.adaptive_avg_pool2d(problem.layout.to_images(planes), 4).flatten(1)
    return torch.cat([10 * thumbnails, rewards[:, None].float()], 1)


def _close(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, _TOLERANCE, 2 * _TOLERANCE)
