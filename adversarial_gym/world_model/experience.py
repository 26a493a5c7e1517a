"""Real steps, with each frame of a stacked observation stored once, as bytes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from adversarial_gym.core.layout import ImageLayout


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
        columns = {field.name: [getattr(p, field.name) for p in parts] for field in fields(cls)}
        offset = 0
        for index, part in enumerate(parts):
            columns["stacks"][index] = part.stacks + offset
            offset += len(part.frames)
        return cls(**{name: torch.cat(column) for name, column in columns.items()})

    def __len__(self) -> int:
        return len(self.stacks)

    def observations(self, steps: Tensor) -> Tensor:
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
    return planes if layout.full_bytes else layout.to_images(planes).mul_(255).round_().byte()


def from_bytes(images: Tensor, layout: ImageLayout) -> Tensor:
    return images if layout.full_bytes else layout.quantise(images / 255)
