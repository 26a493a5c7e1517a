"""A torchrl replay buffer that stores each distinct image plane once.

Consecutive frame stacks share most of their planes, and an observation is the previous step's
next observation. Storing both whole would cost 12.7 GB per 100,000 DMC steps.
"""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.data import LazyTensorStorage, PrioritizedSampler, ReplayBuffer

from adversarial_gym.runtime.progress import muted
from adversarial_gym.runtime.run_directory import RunDirectory

Batch = dict[str, Tensor]


class Replay:
    """The latest `capacity` rows. Fields shaped `(N, C, H, W)` are images."""

    def __init__(
        self, capacity: int, run: RunDirectory | None = None, prioritised: bool = False
    ) -> None:
        self._capacity = capacity
        self._run = run or RunDirectory(None, "", {})
        sampler = PrioritizedSampler(capacity, alpha=0.5, beta=1.0) if prioritised else None
        self._rows = ReplayBuffer(storage=LazyTensorStorage(capacity), sampler=sampler)
        self._planes: dict[int, Tensor] = {}  # chunk number -> (P, H, W)
        self._lengths: dict[int, int] = {}
        self._image_keys: list[str] = []
        self._mirror: Mirror | None = None

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def chunks(self) -> list[int]:
        """What `restore` needs to bring this buffer back from the run directory."""
        return list(self._planes)

    def extend(self, rows: Mapping[str, Tensor]) -> None:
        """Add the rows, and save them as one chunk."""
        number = max(self._planes, default=-1) + 1
        chunk = _pack(rows)
        self._run.save(f"replay/{number}", chunk)
        self._add(number, chunk)

    def restore(self, chunks: list[int]) -> None:
        """Read these chunks back from the run folder."""
        for number in chunks:
            self._add(number, self._run.load(f"replay/{number}"))

    def prune_files(self) -> None:
        """Delete evicted chunks. Call it once the saved state no longer lists them."""
        for number in range(min(self._planes, default=0)):
            self._run.remove(f"replay/{number}")

    def sample(self, size: int, *keys: str) -> Batch:
        """Uniformly, with replacement."""
        return self.take(torch.randint(len(self), (size,)), *keys)

    def sample_on(self, device: torch.device, size: int, *keys: str) -> Batch:
        """Likewise. A GPU draws from a copy of its own, so that each frame is sent to it once."""
        if device.type == "cpu":
            return self.sample(size, *keys)
        mirror = self._mirror = self._mirror or Mirror(device)
        if list(mirror.sizes) != self.chunks:
            mirror.update(self._rows[: len(self)], self._planes, self._image_keys)
        return mirror.sample(size, *keys)

    def prioritised_positions(self, size: int, correction: float) -> tuple[Tensor, Tensor]:
        """With importance weights, which remove the sampling's bias when `correction` is 1."""
        positions, info = self._rows.sampler.sample(self._rows.storage, size)
        weights = torch.as_tensor(info["priority_weight"]).float() ** correction
        return positions, weights / weights.max()

    def set_priorities(self, positions: Tensor, priorities: Tensor) -> None:
        """They are not saved: after `restore`, all rows start equal again."""
        self._rows.update_priority(positions, priorities)

    def take(self, positions: Tensor, *keys: str) -> Batch:
        """These fields of these rows."""
        rows = self._rows[positions]
        return {
            key: self._images(rows["chunk"], rows[key]) if key in self._image_keys else rows[key]
            for key in keys
        }

    def _images(self, chunks: Tensor, indices: Tensor) -> Tensor:
        like = next(iter(self._planes.values()))
        images = like.new_empty((*indices.shape, *like.shape[1:]))
        for image, chunk, index in zip(images, chunks.tolist(), indices, strict=True):
            torch.index_select(self._planes[chunk], 0, index, out=image)
        return images

    def _add(self, number: int, chunk: Mapping[str, Any]) -> None:
        length = len(next(iter(chunk["rows"].values())))
        rows = TensorDict({**chunk["rows"], "chunk": torch.full((length,), number)}, [length])
        with muted("torchrl", "Initialized LazyTensorStorage"):  # it goes to standard output
            self._rows.extend(rows[-self._capacity :])
        self._planes[number], self._lengths[number] = chunk["planes"], length
        self._image_keys = chunk["image_keys"]
        for oldest in self.chunks:
            if sum(self._lengths.values()) - self._lengths[oldest] < self._capacity:
                break
            del self._planes[oldest], self._lengths[oldest]


class Mirror:
    """A replay's rows on a device, with all its planes in one tensor."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._planes = device, torch.empty(0)
        self.sizes: dict[int, int] = {}
        """The planes of each chunk that it holds."""

    def update(self, rows: Any, chunks: Mapping[int, Tensor], image_keys: list[str]) -> None:
        """Drop the chunks that were evicted, and upload the new ones."""
        evicted = sum(size for number, size in self.sizes.items() if number not in chunks)
        kept = [self._planes[evicted:]] if self.sizes else []
        new = [x.to(self._device) for number, x in chunks.items() if number not in self.sizes]
        self._planes, self._image_keys = torch.cat(kept + new), image_keys
        self.sizes = {number: len(planes) for number, planes in chunks.items()}
        starts = torch.tensor([0, *self.sizes.values()]).cumsum(0)[rows["chunk"] - min(chunks)]
        self._rows = {
            key: (value + starts[:, None] if key in image_keys else value).to(self._device)
            for key, value in rows.items()
        }

    def sample(self, size: int, *keys: str) -> Batch:
        """Uniformly, with replacement."""
        positions = torch.randint(len(self._rows["chunk"]), (size,), device=self._device)
        rows = {key: self._rows[key][positions] for key in keys}
        return {key: self._planes[x] if key in self._image_keys else x for key, x in rows.items()}


def _pack(rows: Mapping[str, Tensor]) -> dict[str, Any]:
    image_keys = [key for key, value in rows.items() if value.ndim == 4]
    packed = dict(rows)
    numbers: dict[bytes, int] = {}
    planes: list[Tensor] = []
    for key in image_keys:
        indices = []
        for plane in rows[key].contiguous().flatten(0, 1):
            digest = hashlib.sha256(plane.numpy().data).digest()
            if digest not in numbers:
                numbers[digest] = len(planes)
                planes.append(plane)
            indices.append(numbers[digest])
        packed[key] = torch.tensor(indices).view(rows[key].shape[:2])
    return {"rows": packed, "planes": torch.stack(planes), "image_keys": image_keys}


def stack_rows(rows: Sequence[Mapping[str, Any]]) -> Batch:
    """Dicts of tensors and numbers, one for each step, as one batch."""
    return {key: torch.stack([torch.as_tensor(row[key]) for row in rows]) for key in rows[0]}
