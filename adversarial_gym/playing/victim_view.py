"""The functions through which an attack reaches the victim during one step."""

from functools import cached_property, partial
from typing import Any

import numpy as np
from torch import Tensor

from adversarial_gym.runtime.devices import to_device
from adversarial_gym.runtime.seeding import seed_globals
from adversarial_gym.spaces.batches import take, to_tensors
from adversarial_gym.threats.linf import Threat
from adversarial_gym.victims.access import Access
from adversarial_gym.victims.policy import CountedVictim


class VictimView:
    """Translates between an attack's images and outputs, and the victim's own formats."""

    def __init__(
        self, counted: CountedVictim, threat: Threat, batch: Any, clean: Tensor, seed: int
    ) -> None:
        self._counted, self._codec, self._threat = counted, counted.codec, threat
        self._layout, self._batch, self._clean, self._seed = threat.layout, batch, clean, seed
        self.sloped: bool | None = None
        """Whether any gradient that the attack took was of use. `None` if it took none."""

    def functions(self, access: Access) -> dict[str, Any]:
        """Only what the attack declared, so that a black-box attack cannot reach gradients."""
        functions: dict[str, Any] = {"scored": Access.SCORES in access}
        if access & (Access.ACTIONS | Access.SCORES):
            scored = functions["scored"] and not self._codec.continuous
            functions["query"] = partial(self._query, scored)
        if Access.GRADIENTS in access:
            functions["network"] = self._network
        if Access.CRITIC in access:
            functions["critic"] = self._critic
        return functions

    def _query(
        self, scored: bool, images: Tensor, row: int | None = None, within_budget: bool = True
    ) -> Tensor:
        batch, clean, threat, layout = self._batch, self._clean, self._threat, self._layout
        if row is not None:
            rows = np.full(len(images), row)
            batch, clean, threat = take(batch, rows), clean[rows], threat.of_rows(rows)
        planes = threat.project(clean, images) if within_budget else layout.quantise(images)
        batch = layout.replace(batch, layout.from_planes(planes).cpu().numpy())
        # A stochastic policy draws the same numbers each time, so answers differ by the images.
        seed_globals(self._seed)
        if scored:
            return self._counted.scores(batch, len(images)).to(images.device)
        return self._codec.encode(self._counted.actions(batch, len(images))).to(images.device)

    def _network(self, images: Tensor) -> Tensor:
        if images.requires_grad:
            images = images.view_as(images)
            images.register_hook(self._note_gradient)
        outputs = self._counted.network(self._observations(images), len(images))
        if images.requires_grad and not outputs.requires_grad:
            raise self._counted.error(
                "network",
                "passes no gradient to the attacked image. Remove any no_grad, detach or argmax "
                "from it, and check that it reads the image that key= names.",
            )
        return outputs.to(images.device)

    def _note_gradient(self, gradient: Tensor) -> Tensor:
        gradient = gradient.nan_to_num(0)
        self.sloped = self.sloped or bool(gradient.any())
        return gradient

    def _critic(self, outputs: Tensor) -> Tensor:
        if self._codec.discrete:
            return (self._clean_q_values * outputs).sum(1)
        actions = self._codec.scale(outputs)
        return self._counted.critic(len(outputs), self._clean_observations, actions).to(outputs)

    @cached_property
    def _clean_observations(self) -> Any:
        return self._observations(self._layout.to_images(self._clean))

    @cached_property
    def _clean_q_values(self) -> Tensor:
        values = self._counted.critic(len(self._clean), self._clean_observations)
        return values.detach().to(self._clean.device)

    @cached_property
    def _tensors(self) -> Any:
        return to_tensors(self._batch, lambda tensor: to_device(tensor.clone(), self._clean.device))

    def _observations(self, images: Tensor) -> Any:
        layout = self._layout
        return layout.replace(self._tensors, layout.from_planes(layout.to_units(images)))
