"""What every student learns by: the agent's answers as labels, a loss, and an attack on it."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adversarial_gym.attacks.objectives import allowed, rival_odds, slope
from adversarial_gym.hardening.changes import Changes
from adversarial_gym.learning.loop import Metrics
from adversarial_gym.learning.replay import Batch
from adversarial_gym.runtime.devices import to_device
from adversarial_gym.spaces.actions import ActionCodec
from adversarial_gym.spaces.batches import take
from adversarial_gym.victims.victim import Victim

Sequences = dict[str, Any]
"""Rows of steps: `label` and `counts` are `(B, T, ...)`, and `image` and `extras`, which hold the
frames that a look reads, `(B, T, F, ...)`. With memory, `history` has each row's `History`.
With an `aim`, shaped like the label, an attack pushes towards that."""
_STEPS = (0.625, 0.375, 0.3, 0.2, 0.2)  # of the width of the box
_USUAL_LEAD = 3.0  # of the best logit over the mean one
_ACTION_SHARE = 0.6  # of a label. The rest is the agent's scores, whose near ties an attack can tip
_LEAST_LIKING = 0.01  # below this, one mistake is as bad as another


class Learner(nn.Module, ABC):
    batch_size: int
    ramp: tuple[float, float]
    """The shares of a run between which the changes rise from nothing to their strength."""
    temperature: Tensor
    """For the agent's scores. Q-values can differ by 0.001, which as logits would say nothing."""
    reach: Tensor
    """The size of each output. Only unbounded actions pass 1."""

    def __init__(self, codec: ActionCodec, changes: Changes) -> None:
        super().__init__()
        self.codec, self.changes = codec, changes
        self.register_buffer("temperature", torch.ones(codec.size))

    @abstractmethod
    def extras(self, observations: Any) -> Tensor:
        """What is stored of a batch beside its images, as one vector for each observation."""

    @abstractmethod
    def outputs(self, inputs: Tensor, batch: Sequences) -> tuple[Tensor, list[Any]]:
        """`(B, T, size)` logits and scaled actions, and each row's memory afterwards."""

    @abstractmethod
    def update(self, batch: Sequences, strength: float, progress: float, share: Any) -> Metrics:
        """One gradient step. One half of the rows stays clean, which keeps the skill."""

    @abstractmethod
    def victim(self) -> Victim:
        """The student as it plays now."""

    def read(self, images: Tensor) -> Tensor:
        """Images as `outputs` takes them. Each pixel keeps its order, so a box stays a box."""
        return images

    def calibrate(self, rows: Batch) -> None:
        """By the agent's own play. Scores that lie closer together than logits are sharpened."""
        self.reach.copy_(rows["answer"].abs().amax(0).clamp(min=1))
        for columns, _ in self.codec.parts if "scores" in rows else ():
            own = rows["scores"][:, columns]
            mean = own.where(allowed(own), torch.nan).nanmean(1)
            lead = (own.amax(1) - mean).mean().item()
            self.temperature[columns] = min(1.0, lead / _USUAL_LEAD) or 1.0

    def label(self, actions: Tensor, scores: Tensor | None) -> Tensor:
        """Scores tell a harmless second choice from a fatal one. The action has its say too."""
        if scores is None:
            return actions
        return self.codec.soften(scores / self.temperature.cpu()).lerp(actions, _ACTION_SHARE)

    def harm(self, outputs: Tensor, batch: Sequences) -> Tensor:
        """What the attack raises. The loss would only make a student that is too sure surer."""
        if "aim" in batch:
            return -self.loss(outputs, batch | {"label": batch["aim"]})
        return self.loss(outputs, batch, _odds_of_a_mistake)

    def loss(self, outputs: Tensor, batch: Sequences, of_choices: Any = None) -> Tensor:
        """For each row, the cross-entropy of the choices and the squared error of the rest."""
        labels, counts = (to_device(batch[k], outputs.device) for k in ("label", "counts"))
        each = self.codec.total(
            of_choices or _cross_entropy,
            _squared_error,
            *(outputs.flatten(0, 1), labels.flatten(0, 1), self.reach[None]),
        )
        return (each.view_as(counts) * counts).mean(1)

    @torch.no_grad()
    def inputs(
        self, batch: Sequences, rows: slice | list[int], strength: float, seed: int
    ) -> Tensor:
        """For `outputs`, with the images of some rows changed."""
        planes, rng = to_device(batch["image"], self.reach.device), np.random.default_rng(seed)

        def read(images: Tensor) -> Tensor:
            return self.read(images).unflatten(0, (-1, *planes.shape[1:3]))

        inputs = read(self.changes.layout.to_images(planes.flatten(0, 2)))
        if strength > 0 and len(planes[rows]):
            low, high, is_faint = self.changes.draw(planes[rows].flatten(1, 2), strength, rng)
            if high is None:
                inputs[rows] = read(low)
            else:
                attack = self._attack_faintly if is_faint else self._attack
                inputs[rows] = attack(read(low), read(high), take(batch, rows), rng)
        return inputs

    def _attack(
        self, low: Tensor, high: Tensor, batch: Sequences, rng: np.random.Generator
    ) -> Tensor:
        """PGD from a random place."""
        return low.lerp_(high, self._climb(random_place(low, rng), low, high, batch))

    def _attack_faintly(
        self, low: Tensor, high: Tensor, batch: Sequences, rng: np.random.Generator
    ) -> Tensor:
        """Where every pixel may change a little."""
        return self._attack(low, high, batch, rng)

    def _climb(self, place: Tensor, low: Tensor, high: Tensor, batch: Sequences) -> Tensor:
        """To a more harmful place, between `low` at 0 and `high` at 1.

        One step is soon outwitted by masked gradients. Two can be too, so it goes on while no
        decision in the batch has changed.
        """
        for number, step in enumerate(_STEPS):
            with torch.enable_grad():
                attacked = low.lerp(high, place).requires_grad_()
                outputs = self.outputs(attacked, batch)[0]
                uphill = slope(self.harm(outputs, batch), attacked)
            place = torch.add(place, uphill.sign_(), alpha=step, out=uphill).clamp_(0, 1)
            if number and self.loss(outputs, batch, _is_a_mistake).any():
                break
        return place

    def advance(self, inputs: Tensor, batch: Sequences) -> Tensor:
        """The outputs, after which each row's memory has moved on."""
        outputs, states = self.outputs(inputs, batch)
        for history, state in zip(batch.get("history", ()), states, strict=False):
            history.state = state
        return outputs

    def halves(self, batch: Sequences, strength: float, seed: int) -> Tensor:
        """The mean losses of the first half of the rows, which is changed, and of the other."""
        inputs = self.inputs(batch, slice(len(batch["image"]) // 2), strength, seed)
        return self.loss(self.advance(inputs, batch), batch).view(2, -1).mean(1)


def random_place(low: Tensor, rng: np.random.Generator) -> Tensor:
    """For one image, between a box's low side at 0 and its high side at 1."""
    return torch.from_numpy(rng.random(low.shape[3:], np.float32)).to(low.device)


def draw_seed() -> int:
    """From the global generator, which threads cannot share and still repeat."""
    return int(torch.randint(2**31, ()))


def _cross_entropy(scores: Tensor, wanted: Tensor, _: Tensor) -> Tensor:
    return F.cross_entropy(scores, wanted, reduction="none")


def _odds_of_a_mistake(scores: Tensor, wanted: Tensor, _: Tensor) -> Tensor:
    """Each other choice counts for more, the less the agent likes it."""
    weighted = scores - wanted.clamp(min=_LEAST_LIKING).log()
    return rival_odds(weighted, wanted.argmax(1), torch.ones_like(scores[:, :1]))


def _is_a_mistake(scores: Tensor, wanted: Tensor, _: Tensor) -> Tensor:
    return (scores.argmax(1) != wanted.argmax(1)).float()


def _squared_error(outputs: Tensor, wanted: Tensor, reach: Tensor) -> Tensor:
    # An env clips an action, so past a bound that the agent is at, there is no error.
    past = (wanted.abs() == 1) & (outputs * wanted > 1) & (reach == 1)
    return ((outputs - wanted) / reach).masked_fill(past, 0).square().mean(1)
