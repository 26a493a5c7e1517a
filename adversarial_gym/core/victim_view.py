"""The functions through which an attack reaches the victim during one step."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adversarial_gym.core.actions import ActionCodec
from adversarial_gym.core.batches import map_arrays
from adversarial_gym.core.counting import CountedVictim
from adversarial_gym.core.threat import Threat
from adversarial_gym.core.victim import Access
from adversarial_gym.runtime.devices import evaluating
from adversarial_gym.runtime.seeding import seed_globals


class VictimView:
    """Translates between an attack's images and outputs, and the victim's own formats."""

    def __init__(
        self,
        counted: CountedVictim,
        codec: ActionCodec,
        threat: Threat,
        batch: Any,
        clean: Tensor,
        seed: int,
    ) -> None:
        self._counted, self._codec, self._threat, self._layout = (
            counted,
            codec,
            threat,
            threat.layout,
        )
        self._batch, self._clean, self._seed = batch, clean, seed

    def functions(self, needs: Access) -> dict[str, Any]:
        """Only what the attack declared, so that a black-box attack cannot reach gradients."""
        functions: dict[str, Callable[[Tensor], Tensor]] = {}
        if needs & (Access.ACTIONS | Access.SCORES):
            scored = Access.SCORES in needs and self._codec.discrete
            functions["query"] = lambda images: self._query(images, scored)
        if Access.GRADIENTS in needs:
            functions["network"] = self._network
        if Access.CRITIC in needs:
            functions["critic"] = self._critic
        return functions

    def _query(self, images: Tensor, scored: bool) -> Tensor:
        pixels = self._layout.from_planes(self._threat.project(self._clean, images))
        batch = self._layout.replace(self._batch, pixels.cpu().numpy())
        # A stochastic policy draws the same numbers each time, so answers differ by the images.
        seed_globals(self._seed)
        if scored:
            return _as_logits(self._counted.scores(batch, len(images))).to(images.device)
        return self._codec.encode(self._counted.actions(batch, len(images))).to(images.device)

    def _network(self, images: Tensor) -> Tensor:
        outputs = self._call("network", self._codec.size, self._observations(images))
        if images.requires_grad and not outputs.requires_grad:
            raise self._counted.error(
                "network", "passes no gradient. Remove any no_grad, detach or argmax from it."
            )
        return _as_logits(outputs) if self._codec.discrete else self._codec.encode(outputs)

    def _critic(self, outputs: Tensor) -> Tensor:
        if self._codec.discrete:
            return (self._clean_q_values * outputs).sum(1)
        return self._call("critic", 1, self._clean_observations, self._codec.scale(outputs))[:, 0]

    @cached_property
    def _clean_observations(self) -> Any:
        return self._observations(self._layout.to_images(self._clean))

    @cached_property
    def _clean_q_values(self) -> Tensor:
        return self._call("critic", self._codec.size, self._clean_observations).detach()

    def _observations(self, images: Tensor) -> Any:
        layout = self._layout
        others = map_arrays(
            lambda array: (
                None if array is None else torch.tensor(np.array(array)).to(images.device)
            ),
            layout.replace(self._batch, None),
        )
        return layout.replace(others, layout.from_planes(layout.to_units(images)))

    def _call(self, part: str, width: int, *arguments: Any) -> Tensor:
        counted, size = self._counted, len(self._clean)
        if part == "network":  # a query is a run of the policy; its critic is not one
            counted.counter.spend(size)
        function = getattr(counted.victim, part)
        with counted.blaming(part), counted.from_state(), evaluating(function):
            outputs = function(*arguments)
        if not isinstance(outputs, Tensor) or outputs.numel() != size * width:
            found = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
            raise counted.error(part, f"returned {found}, not a tensor of shape {(size, width)}.")
        if not outputs.isfinite().all():
            raise counted.error(part, "returned NaN or infinity.")
        return outputs.reshape(size, width).float().to(self._clean.device)


def _as_logits(scores: Tensor) -> Tensor:
    """Probabilities flatten out near 0 and 1, where a search would find no slope."""
    if (scores >= 0).all() and ((scores.sum(1) - 1).abs() < 1e-5).all():
        return (scores + 1e-30).log()
    return scores
