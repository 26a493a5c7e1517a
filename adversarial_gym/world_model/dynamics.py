"""Eqs. 5 and 7: the next frame's tokens, the reward and the end, from those before and the action.

Tokens come as *values*, their digits scaled to [-1, 1]. A step's first position holds the stack's
tokens and the action. It predicts the reward, the end and the first group of the next tokens.
Each further position holds one group and predicts the next. In parallel there is one group.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adversarial_gym.world_model.config import DIGITS, WorldModelConfig
from adversarial_gym.world_model.transformer import Cache, Transformer

_PARAMETERS = 5  # of a digit's distribution: two centres, two scales and the odds of the first
_INPUT_NOISE = 0.1  # of a typical step, so that the model learns to mend its own errors


class Dynamics(nn.Module):
    """Each digit either moves on from its last value or jumps: a mixture of two logistics."""

    centre: Tensor
    spread: Tensor
    pace: Tensor
    """Each digit's typical change in a step."""
    reward_moments: Tensor

    def __init__(self, depth: int, actions: int, config: WorldModelConfig) -> None:
        super().__init__()
        digits, width = DIGITS * config.tokens, config.width
        self._groups = 1 if config.parallel else config.tokens
        self._half_level, size = 1 / (config.levels - 1), digits // self._groups
        self.register_buffer("centre", torch.zeros(digits))
        self.register_buffer("spread", torch.ones(digits))
        self.register_buffer("pace", torch.ones(digits))
        self.register_buffer("reward_moments", torch.tensor([0.0, 1.0]))
        self.embed_step = nn.Linear(depth * digits + actions, width)
        self.embed_group = nn.Linear(size, width)
        self.group_identity = nn.Parameter(0.3 * torch.randn(self._groups, width))
        window = config.context * self._groups
        self.transformer = Transformer(config.layers, config.heads, width, window)
        self.next_digits = nn.Linear(width, size * _PARAMETERS)
        self.outcome = nn.Linear(width, 2)
        nn.init.zeros_(self.next_digits.weight)
        nn.init.zeros_(self.outcome.weight)
        self.outcome.bias.data[1] = -4

    def calibrate(self, before: Tensor, after: Tensor, rewards: Tensor) -> None:
        """Take each digit's and the reward's scale from real steps."""
        self.centre.copy_(before.mean(0))
        self.spread.copy_(before.std(0, correction=0) + 2 * self._half_level)
        self.pace.copy_((after - before).abs().mean(0) + self._half_level)
        self.reward_moments.copy_(torch.stack([rewards.mean(), rewards.std(correction=0) + 1e-6]))

    def losses(
        self, stacks: Tensor, actions: Tensor, after: Tensor, rewards: Tensor, ends: Tensor
    ) -> dict[str, Tensor]:
        """Each `(B, T)`, for `(B, T, depth, digits)` stacks and `(B, T, digits)` next values."""
        strength = _INPUT_NOISE * 2 * torch.rand_like(stacks[:, :1, :1, :1])
        stacks = stacks + strength * self.pace * torch.randn_like(stacks)
        groups = self._standardise(after).unflatten(2, (self._groups, -1))[:, :, :-1]
        inputs = torch.cat([self._embed(stacks, actions)[:, :, None], self.embed_group(groups)], 2)
        hidden = self.transformer((inputs + self.group_identity).flatten(1, 2)).view_as(inputs)
        raw = self.next_digits(hidden).float().view(*after.shape, _PARAMETERS)
        centres, scales, odds = self._distribution(raw, stacks[:, :, -1], slice(None))
        distance, half = (after[..., None] - centres) / scales, self._half_level / scales
        # log(sigmoid(d + h) - sigmoid(d - h)), in a form that cannot underflow
        mass = F.logsigmoid(half + distance) + F.logsigmoid(half - distance)
        mass = mass + (-torch.expm1(-2 * half)).log()
        prior = F.logsigmoid(torch.stack([odds, -odds], -1))
        reward, end = self.outcome(hidden[:, :, 0]).float().unbind(2)
        mean, deviation = self.reward_moments
        return {
            "tokens": -(mass + prior).logsumexp(-1).mean(2),
            "reward": (reward - (rewards - mean) / deviation).square(),
            "end": F.binary_cross_entropy_with_logits(end, ends.float(), reduction="none"),
        }

    def predict(
        self, stacks: Tensor, actions: Tensor, cache: Cache, sampler: torch.Generator | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """One step's values, rewards and ends: drawn by `sampler`, or else the likeliest."""
        inputs, groups = self._embed(stacks, actions), []
        size = stacks.shape[2] // self._groups
        for index, identity in enumerate(self.group_identity):
            hidden = self.transformer((inputs + identity)[:, None], cache)[:, 0]
            if index == 0:
                reward, end = self.outcome(hidden).unbind(1)
            part = slice(index * size, (index + 1) * size)
            raw = self.next_digits(hidden).unflatten(1, (size, _PARAMETERS))
            centres, scales, odds = self._distribution(raw, stacks[:, -1], part)
            drawn = centres + scales * _logistic_noise(centres, sampler)
            moves = odds + _logistic_noise(odds, sampler) > 0
            groups.append(self._round(torch.where(moves, drawn[..., 0], drawn[..., 1])))
            inputs = self.embed_group(self._standardise(groups[-1], part))
        mean, deviation = self.reward_moments
        ends = end + _logistic_noise(end, sampler) > 0
        return torch.cat(groups, 1), mean + deviation * reward, ends

    def _embed(self, stacks: Tensor, actions: Tensor) -> Tensor:
        changes = (stacks.diff(dim=-2) / self.pace).asinh().flatten(-2)
        newest = self._standardise(stacks[..., -1, :])
        return self.embed_step(torch.cat([newest, changes, 3 * actions], -1))

    def _distribution(
        self, raw: Tensor, last: Tensor, part: slice
    ) -> tuple[Tensor, Tensor, Tensor]:
        units = torch.stack([self.pace[part], self.spread[part]], 1)
        origins = torch.stack([last[..., part], self.centre[part].expand_as(raw[..., 0])], -1)
        scales = units * F.softplus(raw[..., 2:4]) + 0.2 * self._half_level
        return origins + units * raw[..., :2], scales, raw[..., 4] + 1

    def _standardise(self, values: Tensor, part: slice = slice(None)) -> Tensor:
        return (values - self.centre[part]) / self.spread[part]

    def _round(self, values: Tensor) -> Tensor:
        level = 2 * self._half_level
        return ((values.clamp(-1, 1) + 1) / level).round() * level - 1


def _logistic_noise(like: Tensor, sampler: torch.Generator | None) -> Tensor:
    if sampler is None:
        return torch.zeros_like(like)
    return torch.rand(like.shape, generator=sampler).logit(1e-6).to(like.device)
