"""All that an attack may use during one step, between its images and the victim's own formats."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from adversarial_gym.runtime.devices import to_device
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.actions import action_codec
from adversarial_gym.spaces.batches import take, to_tensors
from adversarial_gym.spaces.history import History
from adversarial_gym.spaces.layout import ImageLayout
from adversarial_gym.threats.threat import Region
from adversarial_gym.victims.access import Access
from adversarial_gym.victims.policy import Policy


@dataclass
class AttackRow:
    """One image of an attack's batch."""

    history: History
    reach: float
    rng: torch.Generator = field(init=False)
    slopes: list[Tensor] = field(default_factory=list)
    """For each gradient that the attack took, whether it was of any use."""

    def __post_init__(self) -> None:
        keyed = self.history.seed is not None
        seed = self.history.key("attack") if keyed else int(torch.randint(2**31, ()))
        self.rng = torch.Generator().manual_seed(seed)


@dataclass(frozen=True)
class AttackContext:
    """Images are float32 `(B, C, H, W)` in [0, 1].

    The victim's *outputs* are `(B, A)`: a score for each discrete action, and a continuous action
    scaled to [-1, 1]. Row `i` of a batch belongs to image `i`.
    """

    action_space: Any
    """The env's own."""
    layout: ImageLayout
    """Which planes of the images belong to which camera."""
    _batch: Any
    _clean: Tensor
    _region: Region
    _rows: Sequence[AttackRow]
    _policy: Policy | None
    _access: Access

    def __post_init__(self) -> None:
        if self._policy is not None and self._policy.victim.cadence.frames:
            for index, row in enumerate(self._rows):
                row.history.clean = take(self._batch, index)

    @property
    def epsilon(self) -> float:
        """The budget: the largest change to a pixel."""
        return max(row.reach for row in self._rows)

    @cached_property
    def radius(self) -> Tensor:
        """The budget of each image, `(B, 1, 1, 1)`."""
        reaches = [row.reach for row in self._rows]
        return torch.tensor(reaches, device=self._clean.device).view(-1, 1, 1, 1)

    @cached_property
    def low(self) -> Tensor:
        """The darkest images that can be delivered."""
        return self.layout.to_images(self._region.low)

    @cached_property
    def high(self) -> Tensor:
        """The brightest images that can be delivered."""
        return self.layout.to_images(self._region.high)

    @property
    def memory(self) -> list[dict[str, Any]]:
        """For each image, a dict that lasts its episode."""
        return [row.history.memory for row in self._rows]

    @cached_property
    def histories(self) -> list[History]:
        """For each image, its episode so far, such as its `step`."""
        return [row.history for row in self._rows]

    @cached_property
    def actions(self) -> Any:
        """The `ActionCodec`, whose `parts` say which outputs belong together."""
        return action_codec(self.action_space) if self._policy is None else self._policy.codec

    @property
    def discrete(self) -> bool:
        """Whether every part of an action is a choice."""
        if self._access:
            return self.actions.discrete
        return isinstance(self.action_space, spaces.Discrete)

    @property
    def scored(self) -> bool:
        """Whether `query` gives scores."""
        return Access.SCORES in self._access

    def of_rows(self, rows: Sequence[int]) -> "AttackContext":
        """The context of some of the images."""
        if (rows := list(rows)) == list(range(len(self._rows))):
            return self
        return replace(
            self,
            _batch=take(self._batch, rows),
            _clean=self._clean[rows],
            _region=self._region.of_rows(rows),
            _rows=[self._rows[row] for row in rows],
        )

    @property
    def rng(self) -> torch.Generator:
        """The first image's generator, on the CPU. `draw` gives each image its own."""
        return self._rows[0].rng

    def draw(self, function: Callable[..., Tensor]) -> Tensor:
        """`function(generator=...)` for each image, stacked. No image's draws depend on another."""
        drawn = [function(generator=row.rng) for row in self._rows]
        return torch.stack(drawn).to(self._clean.device)

    def uniform(self, like: Tensor) -> Tensor:
        """Noise in [-1, 1] with the shape and device of `like`."""
        return self._noise(like, torch.rand).mul_(2).sub_(1)

    def signs(self, like: Tensor) -> Tensor:
        """Random ±1 with the shape and device of `like`."""
        return self._noise(like, _signs).float()

    def random_start(self, images: Tensor) -> Tensor:
        """Images anywhere within the budget."""
        return self.uniform(images).mul_(self.radius).add_(images).clamp_(self.low, self.high)

    def project(self, proposal: Tensor) -> Tensor:
        """The images that would be delivered for a proposal."""
        if not self.layout.full_bytes:
            return self.layout.to_images(self._region.project(self.layout, proposal))
        within = self._region.tie(proposal.detach()).clamp(self.low, self.high)
        return within.mul_(255).round_().div_(255)

    def query(
        self, images: Tensor, row: int | Sequence[int] | None = None, within_budget: bool = True
    ) -> Tensor:
        """Outputs for a proposal as delivered. Unless `scored`, discrete outputs are one-hot.

        With `row=i`, the images are any number of proposals for image `i`, and a list names the
        image of each. With `within_budget=False`, they are shown as they are.
        """
        policy, layout = self._granted(Access.ACTIONS | Access.SCORES), self.layout
        batch, region, rows = self._batch, self._region, self.histories
        if row is not None:
            chosen = list(row) if isinstance(row, Sequence) else [int(row)] * len(images)
            batch, rows = take(batch, chosen), [rows[each] for each in chosen]
            region = region.of_rows(chosen) if within_budget else region
        planes = region.project(layout, images) if within_budget else layout.quantise(images)
        batch = layout.write(batch, planes)
        if self.scored and not policy.codec.continuous:
            return policy.scores(batch, rows).to(images.device)
        return policy.codec.encode(policy.actions(batch, rows)).to(images.device)

    def network(self, images: Tensor) -> Tensor:
        """Differentiable outputs. It needs `GRADIENTS`."""
        policy = self._granted(Access.GRADIENTS)
        outputs = policy.network(self._observations(self._watched(images)), self.histories)
        if images.requires_grad and not outputs.requires_grad:
            raise policy.error(
                "network",
                "passes no gradient to the attacked image. Remove any no_grad, detach or argmax "
                "from it, and check that it reads the image that key= names.",
            )
        return outputs.to(images.device)

    def remembered(self, images: Tensor) -> Tensor:
        """What a recurrent victim would then remember, as `(B, S)`. It needs `GRADIENTS`."""
        policy, images = self._granted(Access.GRADIENTS), self._watched(images)
        state = policy.memory(self._observations(images), self.histories).to(images.device)
        return state + 0 * images.sum((1, 2, 3))[:, None]  # some frames leave no trace in it

    def critic(self, outputs: Tensor) -> Tensor:
        """The `(B,)` value, in the clean state, of actions, one-hot if discrete."""
        policy = self._granted(Access.CRITIC)
        if policy.codec.discrete:
            return (self._clean_q_values * outputs).sum(1)
        actions = policy.codec.scale(outputs)
        return policy.critic(self._clean_observations, self.histories, actions).to(outputs)

    def _granted(self, access: Access) -> Policy:
        """Only what the attack declared, so that a black-box attack cannot reach gradients."""
        if self._policy is None or not access & self._access:
            raise UsageError(
                "The attack used access to the victim that its `needs` does not declare."
            )
        return self._policy

    def _watched(self, images: Tensor) -> Tensor:
        """The same images, with a note taken of each gradient for them."""
        if images.requires_grad:
            images = images.view_as(images)
            images.register_hook(partial(_note_gradient, self._rows))
            for row in (each for each in self._rows if not each.slopes):  # none may ever arrive
                row.slopes.append(torch.zeros((), dtype=torch.bool, device=images.device))
        return images

    def _noise(self, like: Tensor, function: Callable[..., Tensor]) -> Tensor:
        if like.shape[:1] != (len(self._rows),):
            return function(like.shape, generator=self.rng).to(like.device)
        return self.draw(partial(function, like.shape[1:]))

    def _observations(self, images: Tensor) -> Any:
        layout = self.layout
        return layout.replace(self._other_entries, layout.from_planes(layout.to_units(images)))

    @cached_property
    def _other_entries(self) -> Any:
        return to_tensors(self._batch, lambda tensor: to_device(tensor.clone(), self._clean.device))

    @cached_property
    def _clean_observations(self) -> Any:
        return self._observations(self.layout.to_images(self._clean))

    @cached_property
    def _clean_q_values(self) -> Tensor:
        values = self._granted(Access.CRITIC).critic(self._clean_observations, self.histories)
        return values.detach().to(self._clean.device)


def _signs(shape: torch.Size, generator: torch.Generator) -> Tensor:
    """Drawing is the slow part, so each draw gives eight signs."""
    words = torch.randint(-(2**63), 2**63 - 1, (shape.numel() // 8 + 1,), generator=generator)
    return (words.view(torch.int8)[: shape.numel()] >> 7 | 1).view(shape)


def _note_gradient(rows: Sequence[AttackRow], gradient: Tensor) -> Tensor:
    gradient = gradient.nan_to_num(0)
    steepest = gradient.amax((1, 2, 3)).maximum(-gradient.amin((1, 2, 3)))
    for row, sloped in zip(rows, steepest > 0, strict=True):
        row.slopes.append(sloped)
    return gradient
