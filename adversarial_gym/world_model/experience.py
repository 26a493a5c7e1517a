"""Real play for a world model to learn from, with each frame of a stack stored once, as bytes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import islice
from typing import Any

import gymnasium as gym
import torch
import torch.nn.functional as F
from torch import Tensor

from adversarial_gym.learning.replay import stack_rows
from adversarial_gym.playing.rollout import finite_reward, roll_out
from adversarial_gym.spaces.actions import ActionCodec
from adversarial_gym.spaces.batches import stack
from adversarial_gym.spaces.descriptions import EnvSpaces
from adversarial_gym.spaces.history import History
from adversarial_gym.spaces.layout import ImageLayout
from adversarial_gym.victims.policy import Policy

_SPELL_STEPS = 20
_DISORDER = (0.0, 0.0, 0.0, 0.2, 0.4, 1.0)


@dataclass(frozen=True)
class Experience:
    frames: Tensor
    """uint8 `(F, c, H, W)`."""
    stacks: Tensor
    """`(N, k)`: the frames of each step's observation, oldest first."""
    action: Tensor
    reward: Tensor
    terminated: Tensor
    done: Tensor
    """Whether the next row belongs to another episode. The last row's does."""

    @classmethod
    def of(cls, rows: Mapping[str, Tensor], layout: ImageLayout, channels: int) -> "Experience":
        """From consecutive steps, whose `clean` planes hold frames of `channels` channels."""
        stacked = to_bytes(rows["clean"], layout).unflatten(1, (-1, channels))
        done = rows["done"].clone()
        done[-1] = True
        depth = stacked.shape[1]
        is_new = done.roll(1)[:, None] | (torch.arange(depth) == depth - 1)
        newest = is_new.sum(1).cumsum(0) - 1
        stacks = newest[:, None] + torch.arange(1 - depth, 1)
        outcome = rows["action"].float(), rows["reward"].float(), rows["terminated"], done
        return cls(stacked[is_new], stacks, *outcome)

    @classmethod
    def join(cls, parts: Sequence["Experience"]) -> "Experience":
        """One after another."""
        columns = {field.name: [getattr(p, field.name) for p in parts] for field in fields(cls)}
        offset = 0
        for index, part in enumerate(parts):
            columns["stacks"][index] = part.stacks + offset
            offset += len(part.frames)
        return cls(**{name: torch.cat(column) for name, column in columns.items()})

    def __len__(self) -> int:
        return len(self.stacks)

    def observations(self, steps: Tensor) -> Tensor:
        """Those steps' stacks, as uint8 `(..., C, H, W)`."""
        return self.frames[self.stacks[steps]].flatten(-4, -3)

    def windows(self, starts: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """`length` steps from each start, and which of them lie in its episode."""
        steps = (starts[:, None] + torch.arange(length)).clamp(max=len(self) - 1)
        ends = self.done[steps].long()
        return steps, ends.cumsum(1) == ends


def frame_channels(rows: Mapping[str, Tensor]) -> int:
    """The channels that each step adds: fewer than all, if the env stacks frames."""
    planes, total = rows["clean"], rows["clean"].shape[1]
    steps = (~rows["done"][:-1]).nonzero()[:, 0].tolist()
    for size in range(1, total):
        shifted = (torch.equal(planes[i + 1, :-size], planes[i, size:]) for i in steps)
        if steps and total % size == 0 and all(shifted):
            return size
    return total


def to_bytes(planes: Tensor, layout: ImageLayout) -> Tensor:
    """Planes of any dtype and range, with 8 bits a channel."""
    return planes if layout.full_bytes else layout.to_images(planes).mul_(255).round_().byte()


def from_bytes(images: Tensor, layout: ImageLayout) -> Tensor:
    """The inverse of `to_bytes`, as nearly as the space allows."""
    return images if layout.full_bytes else layout.quantise(images / 255)


def play(
    env: gym.Env,
    spaces: EnvSpaces,
    counted: Policy | None,
    steps: int,
    seed: int,
    explore: bool,
) -> dict[str, Tensor]:
    """`steps` consecutive steps from a reset. With no policy, the actions are random.

    `explore` mixes in spells of noisy and random actions. If the action followed from the
    frame, the model could not learn what another action would have done.
    """
    codec, rows, disorder = spaces.codec, list[dict[str, Any]](), 0.0

    def choose(observations: dict[int, Any]) -> list[tuple[Any, Any]]:
        nonlocal disorder
        if explore and torch.rand(()) < 1 / _SPELL_STEPS:
            disorder = _DISORDER[int(torch.randint(len(_DISORDER), ()))]
        clean, action = spaces.layout.read(observations[0])[0], random_actions(codec, 1)[0]
        if counted is not None:
            chosen = codec.encode(counted.act(stack([observations[0]]), [History()]))[0]
            action = _disturb(chosen, action, disorder, codec.discrete)
        return [(codec.decode(action), {"clean": clean, "action": action})]

    seeds = (seed + len(rows) for _ in range(steps))
    victim = None if counted is None else counted.victim
    for step in islice(roll_out([env], [seeds], choose, victim=victim), steps):
        outcome = {"terminated": step.terminated, "done": step.done}
        rows.append({**step.choice, "reward": finite_reward(step.reward), **outcome})
    return stack_rows(rows)


def random_actions(codec: ActionCodec, count: int) -> Tensor:
    """Uniform ones, encoded."""
    if codec.discrete:
        return F.one_hot(torch.randint(codec.size, (count,)), codec.size).float()
    return torch.rand(count, codec.size) * 2 - 1


def _disturb(chosen: Tensor, random: Tensor, disorder: float, discrete: bool) -> Tensor:
    if discrete or disorder in (0, 1):
        return random if torch.rand(()) < disorder else chosen
    return (chosen + 2 * disorder * random).clamp(-1, 1)
