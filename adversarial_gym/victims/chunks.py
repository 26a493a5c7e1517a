"""When a policy looks, and which frames it then reads. Both follow from the episode's step."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map

from adversarial_gym.spaces.batches import stack, take, to_tensors
from adversarial_gym.spaces.history import History


class Cadence(NamedTuple):
    """It looks at step 0 and after every `steps` more, at its last `frames` observations.

    >>> cadence = Cadence(steps=4, frames=2)
    >>> [step for step in range(9) if cadence.reads(step)], cadence.looks_in(9)
    ([0, 3, 4, 7, 8], 3)
    """

    steps: int = 1
    frames: int | None = None
    """With `None`, it takes one observation as the env has it, with no axis for time."""

    def looks(self, step: int) -> bool:
        """Whether the policy is asked at this step."""
        return step % self.steps == 0

    def looks_in(self, steps: int) -> int:
        """The queries that an episode of this length costs."""
        return -(-steps // self.steps)

    def reads(self, step: int, lasts: int = 1) -> bool:
        """Whether a look sees a change made at this step, which stays for `lasts` observations."""
        return -step % self.steps < (self.frames or 1) + lasts - 1

    @property
    def rereads(self) -> bool:
        """Whether a frame is read by more than one look, which makes the window a memory."""
        return (self.frames or 1) > self.steps

    def note(self, batch: Any, rows: Sequence[History]) -> None:
        """Keep what each row was shown at this step, for as long as a look may read it."""
        frames = self.frames or 1
        for index, row in enumerate(rows if frames > 1 else ()):
            if self.reads(row.step):
                recent = {step: x for step, x in row.frames.items() if step > row.step - frames}
                row.frames = recent | {row.step: deepcopy(take(batch, index))}

    def windows(self, batch: Any, rows: Sequence[History]) -> Any:
        """What each row's next look reads, `(B, frames, ...)`, with gradients to the batch.

        The row's clean observation stands in for those that are still to come.
        """
        if self.frames is None:
            return batch
        windows = []
        for index, row in enumerate(rows):
            now, look = take(batch, index), row.step + -row.step % self.steps
            steps = [max(0, look - age) for age in reversed(range(self.frames))]
            others = (row.frames.get(x) if x < row.step else row.clean for x in steps)
            past = (None if x == row.step else each for x, each in zip(steps, others, strict=True))
            windows.append(stack([now if x is None else tree_map(_like, now, x) for x in past]))
        return stack(windows)

    def at_start(self, observation: Any) -> Any:
        """What it reads when an episode begins with this observation."""
        return observation if self.frames is None else stack([observation] * self.frames)


def _like(now: Any, past: Any) -> Any:
    return to_tensors(past).to(now) if torch.is_tensor(now) else past
