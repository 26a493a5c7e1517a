"""A causal Transformer over a sliding window, with a key-value cache."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass
class Cache:
    """What the next position may attend to. Each row can be cleared alone."""

    entries: list[Tensor]
    """For each layer, keys and values `(2, B, heads, window - 1, size)`, newest last."""
    filled: Tensor
    """`(B,)`: how many of them are real."""


class Transformer(nn.Module):
    """Positions are only relative (a bias that grows with distance), so the window can slide."""

    def __init__(self, layers: int, heads: int, width: int, window: int) -> None:
        super().__init__()
        self._heads, self._width, self._window = heads, width, window
        self.blocks = nn.ModuleList(_Block(heads, width) for _ in range(layers))
        self.norm = nn.LayerNorm(width)

    def empty_cache(self, rows: int, device: torch.device) -> Cache:
        """For `rows` episodes that have not begun."""
        shape = (2, rows, self._heads, self._window - 1, self._width // self._heads)
        entries = [torch.zeros(shape, device=device) for _ in self.blocks]
        return Cache(entries, torch.zeros(rows, dtype=torch.long, device=device))

    def forward(self, inputs: Tensor, cache: Cache | None = None) -> Tensor:
        """`(B, L, width)`. With a cache, they follow what it holds, and are added to it."""
        length, past = inputs.shape[1], 0 if cache is None else self._window - 1
        keys = torch.arange(-past, length, device=inputs.device)
        distance = keys[past:, None] - keys
        slopes = 2.0 ** (1 - torch.arange(self._heads, device=inputs.device))
        bias = -(slopes * 4 / self._window)[:, None, None] * distance
        hidden = (distance < 0) | (distance >= self._window)
        if cache is not None:
            hidden = hidden | (keys < -cache.filled[:, None, None, None])
            cache.filled = cache.filled + length
        bias = torch.where(hidden, -torch.inf, bias)
        for index, block in enumerate(self.blocks):
            inputs, entries = block(inputs, bias, None if cache is None else cache.entries[index])
            if cache is not None:
                cache.entries[index] = entries[..., length:, :]
        return self.norm(inputs)


class _Block(nn.Module):
    def __init__(self, heads: int, width: int) -> None:
        super().__init__()
        self._heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width)
        )

    def forward(self, inputs: Tensor, bias: Tensor, past: Tensor | None) -> tuple[Tensor, Tensor]:
        parts = self.project(inputs).unflatten(2, (3, self._heads, -1)).permute(2, 0, 3, 1, 4)
        queries, entries = parts[0], parts[1:]  # each (B, heads, L, size)
        if past is not None:
            entries = torch.cat([past, entries], 3)
        mixed = F.scaled_dot_product_attention(queries, entries[0], entries[1], bias)
        inputs = inputs + self.merge(mixed.transpose(1, 2).flatten(2))
        return inputs + self.feed_forward(inputs), entries
