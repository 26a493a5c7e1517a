"""The student's network, for any images, any other numbers, and any actions."""

import math
from collections.abc import Mapping
from functools import reduce
from itertools import accumulate
from operator import getitem
from typing import Any, Self

import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor, nn

from adversarial_gym.hardening.convolutions import NETWORKS
from adversarial_gym.learning.critics import TwinCritics
from adversarial_gym.learning.networks import initialise_for_relu
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.actions import MASKS, action_codec
from adversarial_gym.spaces.batches import map_arrays
from adversarial_gym.spaces.descriptions import build_space
from adversarial_gym.spaces.image_search import image_paths, leaves, path_name
from adversarial_gym.spaces.layout import find_layout

_CHANNELS, _PROJECTED, _HIDDEN, _MOST_EXTRAS = 32, 128, 256, 4096
_REMEMBERED = 128
_LONGEST_MEMORY = 100  # in steps, of a new student's slowest unit
_FINEST_GRID = 24  # cells to a side
_LEAK, _UNSTORED_LEAK = 0.001, 0.02  # the second is that of format 2
_MASKED = -1e8
_MAP_VALUES = 2048  # that are read of all depth and masks together, where they are too many


class Student(nn.Module):
    """From a batch of observations to a batch of actions, both as the env has them, in tensors."""

    rest: Tensor
    """Each pixel's usual value."""
    ignored: Tensor
    """How far each pixel may stray from it unnoticed."""
    leak: Tensor
    """The share of such a change that passes. It gives an attack a gradient there.

    It has to be tiny: summed over a whole background, a fiftieth can switch units on.
    """
    contrast: Tensor
    extras_mean: Tensor
    extras_std: Tensor
    reach: Tensor
    """The size of each output. Only unbounded actions pass 1."""
    order: Tensor
    """Where each pixel of each patch lies in a flattened image."""

    def __init__(
        self,
        observations: Mapping[str, Any],
        actions: Mapping[str, Any],
        place: Mapping[str, Any],
        network: str = "shallow",
        chunk: int | None = None,
        frames: int | None = None,
        remembers: bool = False,
    ) -> None:
        """The spaces are as `describe_space` gives them, and `place` is for `find_layout`.

        The last three are the agent's own: `chunk` and `frames` are as for a `Victim`.
        """
        super().__init__()
        self.arguments: dict[str, Any] = {
            "observations": observations,
            "actions": actions,
            "place": place,
        }
        self.arguments |= {"network": network, "chunk": chunk, "frames": frames}
        self.arguments["remembers"] = remembers
        self.chunk, self.frames = chunk, frames
        self.is_reactive = not (chunk or frames or remembers)
        """Whether it gives one action for one observation. Only then has it critics."""
        entries = leaves(space := build_space(observations))
        maps = [path for path in image_paths(space) if isinstance(entries[path], spaces.Box)]
        # A stored student without a key took every image for a camera, depth included.
        self.layout = find_layout(space, **{**place, "key": place.get("key") or maps or None})
        self.codec = action_codec(build_space(actions), chunk)
        images = [image.path for image in self.layout.images]
        self._others = {path: each for path, each in entries.items() if path not in images}
        sizes = {path: spaces.flatdim(each) for path, each in self._others.items()}
        maps = [path for path in maps if path in sizes and sum(sizes.values()) > _MOST_EXTRAS]
        stride = math.ceil(math.sqrt(sum(map(sizes.__getitem__, maps)) / _MAP_VALUES))
        self._grids = {path: _grid(self._others[path].shape, stride) for path in maps}
        for path, kept in self._grids.items():
            shape = torch.empty(self._others[path].shape, device="meta")[kept].shape
            self._others[path], sizes[path] = spaces.Box(-math.inf, math.inf, shape), shape.numel()
        if (extras := sum(sizes.values())) > _MOST_EXTRAS:
            raise UsageError(
                f"Beside its images, a student reads at most {_MOST_EXTRAS:,} numbers, and "
                f"{path_name(max(sizes, key=sizes.__getitem__))!r} alone has "
                f"{max(sizes.values()):,}. If it is an image, add it to key=."
            )
        ends = dict(zip(sizes, accumulate(sizes.values()), strict=True))
        has_masks = self.codec.discrete and sizes.get((MASKS,)) == self.codec.size
        self._masks = slice(ends[MASKS,] - self.codec.size, ends[MASKS,]) if has_masks else None

        channels, *size = self.layout.shape
        self._patch = max(2, math.ceil(max(size) / _FINEST_GRID))
        grid = [math.ceil(side / self._patch) for side in size]
        cells = (*grid, channels * self._patch**2)
        self.embedding = nn.Linear(cells[-1], _CHANNELS)
        self.convolutions, features = NETWORKS[network](grid, _CHANNELS)
        self.convolutions.to(memory_format=torch.channels_last)
        initialise_for_relu(self.embedding)
        self.projection, self.norm = nn.Linear(features, _PROJECTED), nn.LayerNorm(_PROJECTED)
        read = (frames or 1) * (_PROJECTED + extras)
        self.trunk = nn.Sequential(nn.Linear(read, _HIDDEN), nn.ReLU())
        self.memory = _slow_to_forget(nn.GRUCell(_HIDDEN, _REMEMBERED)) if remembers else None
        self.actor = nn.Linear(_HIDDEN + remembers * _REMEMBERED, self.codec.size)
        if self.is_reactive:
            self.critics = TwinCritics(_HIDDEN + self.codec.size, 64)
        self.register_buffer("rest", torch.zeros(cells))
        self.register_buffer("ignored", torch.zeros(cells))
        self.register_buffer("leak", torch.tensor(_LEAK))
        self.register_load_state_dict_pre_hook(_add_unstored_leak)
        self.register_buffer("contrast", torch.ones(()))
        self.register_buffer("extras_mean", torch.zeros(extras))
        self.register_buffer("extras_std", torch.ones(extras))
        self.register_buffer("reach", torch.ones(self.codec.size))
        pixels = torch.arange(math.prod(cells)).view(channels, grid[0], self._patch, grid[1], -1)
        self.register_buffer("order", pixels.permute(1, 3, 0, 2, 4).flatten(), persistent=False)

    @torch.no_grad()
    def calibrate(self, images: Tensor, extras: Tensor, epsilon: float) -> None:
        """Scale the inputs by the agent's own play.

        A pixel that either rests or jumps by more than 2ε, as in a still background, says nothing
        by a change within ε. Ignoring those takes most of an attack's pixels away from it.
        """
        self.rest.copy_(self._patches(images).median(0).values)
        strays = self.strays(images).abs()
        faint = ((strays > 0) & (strays <= 2 * epsilon)).float().mean(0)
        self.ignored.copy_(epsilon * (faint < 0.1))
        self.contrast.fill_(max(4.0, 1 / max(strays.max().item(), epsilon, 0.02)))
        self.extras_mean.copy_(extras.mean(0))
        spread = (extras - self.extras_mean).square().mean(0).sqrt()
        self.extras_std.copy_(spread.where(spread > 1e-6, 1))

    @torch.no_grad()
    def half_precision(self) -> Self:
        """Round the weights as a checkpoint stores them, so that saving changes no action."""
        for weights in self.parameters():
            weights.copy_(weights.half())
        return self

    def read(self, batch: Any) -> tuple[Tensor, Tensor]:
        """A batch of observations as what it notices of their images, and their other numbers."""
        (height, width), device, planes = self.layout.shape[1:], self.rest.device, []
        for image in self.layout.images:
            pixels = reduce(getitem, image.path, batch)
            if pixels.shape[1:] != image.space.shape:
                raise UsageError(
                    f"The student takes {image.space.shape} images, not {tuple(pixels.shape[1:])}."
                )
            own = image.to_images(image.to_planes(pixels)).to(device)
            planes.append(_padded(own, height, width))
        images = torch.cat(planes, 1) if len(planes) > 1 else planes[0]
        return self.notice(self.strays(images)), self.extras(batch)

    def extras(self, batch: Any) -> Tensor:
        """All but the images, as one vector for each observation."""
        pixels = reduce(getitem, self.layout.images[0].path, batch)
        entries = (
            _flatten(space, reduce(getitem, path, batch)[:, *self._grids.get(path, ())])
            for path, space in self._others.items()
        )
        empty = self.rest.new_zeros(pixels.shape[0], 0)
        return torch.cat([empty, *(each.to(empty) for each in entries)], 1)

    def strays(self, images: Tensor) -> Tensor:
        """Each pixel's distance from its rest, as `(B, rows, columns, a patch's pixels)`."""
        return self._patches(images) - self.rest

    def notice(self, strays: Tensor) -> Tensor:
        """Without what it ignores. Each pixel keeps its order, so a box stays a box."""
        hidden = (fixed := strays.detach()).clamp(-self.ignored, self.ignored)
        if strays.requires_grad:  # the slope of `clamp`, whose own backward pass is far slower
            hidden = hidden.addcmul(hidden.clone().eq_(fixed), strays - fixed)
        return strays.addcmul(hidden, self.leak - 1)

    def features(self, noticed: Tensor, extras: Tensor) -> Tensor:
        """What the actor and the critics share. The frames of one look follow each other."""
        cells = F.linear(noticed, self.contrast * self.embedding.weight, self.embedding.bias)
        maps = self.convolutions(cells.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).flatten(1)
        numbers = ((extras - self.extras_mean) / self.extras_std).asinh()
        each = torch.cat([self.norm(self.projection(maps)).relu(), numbers], 1)
        return self.trunk(each.unflatten(0, (-1, self.frames or 1)).flatten(1))

    def initial_state(self) -> Tensor:
        """The memory of one episode that starts now."""
        return self.rest.new_zeros(1, _REMEMBERED)

    def unroll(self, noticed: Tensor, extras: Tensor, state: Any) -> tuple[Tensor, Any]:
        """From `(B, T, frames, ...)` to `(B, T, size)` outputs, and the memory after them."""
        rows = extras.shape[:2]
        features = self.features(noticed.flatten(0, 2), extras.flatten(0, 2)).unflatten(0, rows)
        if self.memory is not None:
            states = [state := self.memory(each, state) for each in features.unbind(1)]
            features, state = torch.cat([features, torch.stack(states, 1)], 2), state.float()
        outputs = self.act(features.flatten(0, 1), extras[:, :, -1].flatten(0, 1))
        return outputs.unflatten(0, rows), state

    def look(self, batch: Any, state: Any = None) -> tuple[Tensor, Any]:
        """The outputs for a batch of observations, or of windows of them, and the next memory."""
        each = map_arrays(lambda x: x.reshape(-1, *x.shape[2:]), batch) if self.frames else batch
        noticed, extras = (x.unflatten(0, (-1, 1, self.frames or 1)) for x in self.read(each))
        outputs, state = self.unroll(noticed, extras, state)
        return outputs[:, 0], state

    def act(self, features: Tensor, extras: Tensor) -> Tensor:
        """A logit for each choice, and continuous actions scaled to [-1, 1]."""
        return self.mask(self.actor(features).float() * self.reach, extras)

    def mask(self, outputs: Tensor, extras: Tensor) -> Tensor:
        """Rule out the actions that the observation forbids."""
        if self._masks is None:
            return outputs
        return outputs.masked_fill(extras[:, self._masks] == 0, _MASKED)

    def forward(self, observations: Any, state: Any = None) -> Any:
        """With memory, it takes a `(B, 128)` state, zeros at first, and also gives the next."""
        outputs, state = self.look(observations, state)
        return self.codec.choose(outputs) if state is None else (self.codec.choose(outputs), state)

    def _patches(self, images: Tensor) -> Tensor:
        """In this order the first layer is a matrix product, which is far faster on a CPU."""
        (rows, columns, _), side = self.rest.shape, self._patch
        pixels = _padded(images, rows * side, columns * side).flatten(1)
        # Gathering takes a third of the time that copying a permuted view does.
        return pixels.gather(1, self.order.expand_as(pixels)).unflatten(1, self.rest.shape)


def _add_unstored_leak(_: Student, weights: dict[str, Tensor], prefix: str, *__: Any) -> None:
    weights.setdefault(f"{prefix}leak", torch.tensor(_UNSTORED_LEAK))


@torch.no_grad()
def _slow_to_forget(cell: nn.GRUCell) -> nn.GRUCell:
    """Chrono initialisation (Tallec and Ollivier, 2018), so that gradients reach an early cue."""
    keeping = cell.bias_hh.chunk(3)[1]
    keeping.copy_(torch.linspace(0, math.log(_LONGEST_MEMORY), len(keeping)))
    return cell


def _padded(images: Tensor, height: int, width: int) -> Tensor:
    right, bottom = width - images.shape[3], height - images.shape[2]
    return F.pad(images, (0, right, 0, bottom)) if right or bottom else images


def _grid(shape: tuple[int, ...], stride: int) -> tuple[slice, ...]:
    """Every `stride`th row and column, which are the two longest axes."""
    return tuple(slice(None, None, stride if side >= sorted(shape)[-2] else 1) for side in shape)


def _flatten(space: Any, entry: Tensor) -> Tensor:
    if not hasattr(space, "start"):  # neither Discrete nor MultiDiscrete
        return entry.reshape(-1, spaces.flatdim(space)).float().nan_to_num(0, 0, 0)
    counts, starts = (space.nvec if space.shape else space.n).flat, space.start.flat
    choices = zip(entry.reshape(-1, len(counts)).long().unbind(1), starts, counts, strict=True)
    return torch.cat([F.one_hot(x - int(start), int(n)) for x, start, n in choices], 1).float()
