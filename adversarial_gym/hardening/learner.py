"""The student's loss, and the attack that it trains against."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adversarial_gym.attacks.objectives import allowed, slope
from adversarial_gym.hardening.student import Student
from adversarial_gym.hardening.threads import Share
from adversarial_gym.learning.loop import Metrics
from adversarial_gym.learning.muon import Muon
from adversarial_gym.learning.replay import Batch
from adversarial_gym.runtime.devices import mixed_precision, to_device
from adversarial_gym.spaces.batches import take

ChangeFrames = Callable[[Tensor, float, np.random.Generator], Tensor]
"""From images and a strength from 0 to 1 to changed images."""
_LEARNING_RATE = 0.01
_CACHED_PIXELS = 2**20  # in a piece of a batch: passes over them are faster within a CPU's cache
_USUAL_LEAD = 3.0  # of the best logit over the mean one


class Learner(nn.Module):
    temperature: Tensor
    """For the agent's scores. Q-values can differ by 0.001, which as logits would say nothing."""

    def __init__(self, student: Student, threat: float | ChangeFrames) -> None:
        """`threat` is an ε, or natural changes."""
        super().__init__()
        self.student, self._threat = student, threat
        self.register_buffer("temperature", torch.ones(student.codec.size))
        self.optimiser = Muon(student.parameters(), _LEARNING_RATE)

    @cached_property
    def _learnt(self) -> list[Tensor]:
        return [x for name, x in self.student.named_parameters() if "critics" not in name]

    def calibrate(
        self, images: Tensor, extras: Tensor, actions: Tensor, scores: Tensor | None
    ) -> None:
        """By the agent's own play. Scores that lie closer together than logits are sharpened."""
        self.student.calibrate(
            images, extras, actions, 0 if callable(self._threat) else self._threat
        )
        if scores is None:
            return
        for columns, _ in self.student.codec.parts:
            own = scores[:, columns]
            mean = own.where(allowed(own), torch.nan).nanmean(1)
            lead = (own.amax(1) - mean).mean().item()
            self.temperature[columns] = min(1.0, lead / _USUAL_LEAD) or 1.0

    def label(self, actions: Tensor, scores: Tensor | None) -> Tensor:
        """Scores tell a harmless second choice from a fatal one. The action has its say too."""
        if scores is None:
            return actions
        return self.student.codec.soften(scores / self.temperature.cpu()).lerp(actions, 0.2)

    def loss(self, noticed: Tensor, extras: Tensor, labels: Tensor) -> Tensor:
        """For each image, the cross-entropy of the choices and the squared error of the rest."""
        with mixed_precision(noticed.device):
            outputs = self.student.outputs(noticed, extras)
        return self.student.codec.total(
            lambda scores, wanted, _: F.cross_entropy(scores, wanted, reduction="none"),
            _squared_error,
            *(outputs, labels, self.student.reach[None]),
        )

    @torch.no_grad()
    def inputs(
        self, batch: Batch, rows: slice, strength: float, seed: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The arguments of `loss`, with the images of some rows changed."""
        student, threat, device = self.student, self._threat, self.temperature.device
        planes, extras, labels = (to_device(batch[k], device) for k in ("image", "extras", "label"))
        images, rng = student.layout.to_images(planes), np.random.default_rng(seed)
        changed = strength > 0 and len(images[rows]) > 0
        if changed and callable(threat):
            images[rows] = threat(images[rows], strength, rng)
        noticed = student.notice(strays := student.strays(images))
        if changed and not callable(threat):
            low, high = (student.notice(strays[rows] + way * strength * threat) for way in (-1, 1))
            start = torch.from_numpy(rng.random(low.shape[1:], np.float32)).to(device)
            noticed[rows] = self._attack(low, high, start, extras[rows], labels[rows])
        return noticed, extras, labels

    def _attack(
        self, low: Tensor, high: Tensor, place: Tensor, extras: Tensor, labels: Tensor
    ) -> Tensor:
        """Two steps of PGD from a random `place`, between `low` at 0 and `high` at 1.

        One alone is soon outwitted by masked gradients.
        """
        for step in (0.625, 0.375):
            with torch.enable_grad():
                attacked = low.lerp(high, place).requires_grad_()
                uphill = slope(self.loss(attacked, extras, labels), attacked)
            place = torch.add(place, uphill.sign_(), alpha=step, out=uphill).clamp_(0, 1)
        return low.lerp_(high, place)

    def update(self, batch: Batch, strength: float, progress: float, share: Share) -> Metrics:
        """One gradient step, in pieces that are summed in order, whichever thread had them."""
        size, count = len(batch["image"]), 2 if self.temperature.is_cpu else 1
        while 1 < count < size // 2 and batch["image"].numel() > count * _CACHED_PIXELS:
            count *= 2
        pieces = [take(batch, slice(first, None, count)) for first in range(count)]
        found = share(partial(self._learn, strength), pieces, [draw_seed() for _ in pieces])
        losses, *gradients = (sum(others, first) for first, *others in zip(*found, strict=True))
        for weights, gradient in zip(self._learnt, gradients, strict=True):
            weights.grad = gradient / size
        self.optimiser.set_rate(_LEARNING_RATE * min(1.0, 1.5 * (1 - progress)))
        self.optimiser.step(share=share)
        changed_loss, clean_loss = (losses / count).tolist()
        return {"clean_loss": clean_loss, "changed_loss": changed_loss}

    def _learn(self, strength: float, piece: Batch, seed: int) -> tuple[Tensor, ...]:
        """Each half's loss, and the gradients. One half stays clean, which keeps the skill."""
        loss = self.loss(*self.inputs(piece, slice(len(piece["image"]) // 2), strength, seed))
        return loss.detach().view(2, -1).mean(1), *torch.autograd.grad(loss.sum(), self._learnt)


def draw_seed() -> int:
    """From the global generator, which threads cannot share and still repeat."""
    return int(torch.randint(2**31, ()))


def _squared_error(outputs: Tensor, wanted: Tensor, reach: Tensor) -> Tensor:
    # An env clips an action, so past a bound that the agent is at, there is no error.
    past = (wanted.abs() == 1) & (outputs * wanted > 1) & (reach == 1)
    return ((outputs - wanted) / reach).masked_fill(past, 0).square().mean(1)
