"""Real play for a world model to learn from."""

from typing import Any

import gymnasium as gym
import torch
import torch.nn.functional as F
from torch import Tensor

from adversarial_gym.core.actions import ActionCodec
from adversarial_gym.core.interface import Interface
from adversarial_gym.core.probe import Probe
from adversarial_gym.core.rewards import finite_reward

_SPELL_STEPS = 20
_DISORDER = (0.0, 0.0, 0.0, 0.2, 0.4, 1.0)


def play(
    env: gym.Env, interface: Interface, probe: Probe | None, steps: int, seed: int, explore: bool
) -> dict[str, Tensor]:
    """`steps` consecutive steps from a reset. With no policy, the actions are random.

    `explore` mixes in spells of noisy and random actions. If the action followed from the
    frame, the model could not learn what another action would have done.
    """
    codec, rows, done, disorder = interface.codec, [], True, 0.0
    observation: Any = None
    for step in range(steps):
        if done:
            observation, _ = env.reset(seed=seed + step)
            if probe is not None:
                probe.victim.reset()
        if explore and torch.rand(()) < 1 / _SPELL_STEPS:
            disorder = _DISORDER[int(torch.randint(len(_DISORDER), ()))]
        clean, action = interface.layout.read(observation)[0], random_actions(codec, 1)[0]
        if probe is not None:
            chosen = codec.encode(torch.as_tensor(probe.act(observation))[None])[0]
            action = _disturb(chosen, action, disorder, codec.discrete)
        observation, reward, terminated, truncated, _ = env.step(codec.decode(action))
        done = bool(terminated or truncated)
        outcome = {"reward": finite_reward(reward), "terminated": bool(terminated), "done": done}
        rows.append({"clean": clean, "action": action, **outcome})
    return {key: torch.stack([torch.as_tensor(row[key]) for row in rows]) for key in rows[0]}


def random_actions(codec: ActionCodec, count: int) -> Tensor:
    if codec.discrete:
        return F.one_hot(torch.randint(codec.size, (count,)), codec.size).float()
    return torch.rand(count, codec.size) * 2 - 1


def _disturb(chosen: Tensor, random: Tensor, disorder: float, discrete: bool) -> Tensor:
    if discrete or disorder in (0, 1):
        return random if torch.rand(()) < disorder else chosen
    return (chosen + 2 * disorder * random).clamp(-1, 1)
