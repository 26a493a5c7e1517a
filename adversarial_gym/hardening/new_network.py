"""Training a student that starts from nothing."""

import copy
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from adversarial_gym.hardening.changes import Changes
from adversarial_gym.hardening.learner import Learner, Sequences, draw_seed
from adversarial_gym.hardening.sampling import SEEN
from adversarial_gym.hardening.student import Student
from adversarial_gym.hardening.threads import Share
from adversarial_gym.hardening.victim import HardenedVictim
from adversarial_gym.learning.critics import STEP_KEYS, fit_critics
from adversarial_gym.learning.loop import Metrics
from adversarial_gym.learning.muon import Muon
from adversarial_gym.learning.replay import Batch, Replay
from adversarial_gym.runtime.devices import mixed_precision, to_device
from adversarial_gym.spaces.batches import take, to_tensors

_LEARNING_RATE = 0.01
_CACHED_PIXELS = 2**20  # in a piece of a batch: passes over them are faster within a CPU's cache
_CALIBRATION_FRAMES = 256
_CRITIC_STEPS, _DISCOUNT = 8_000, 0.95


class NewNetwork(Learner):
    batch_size, ramp = 64, (0.15, 0.55)

    def __init__(self, student: Student, changes: Changes) -> None:
        super().__init__(student.codec, changes)
        self.student = student
        self.optimiser = Muon(student.parameters(), _LEARNING_RATE)

    @property
    def reach(self) -> Tensor:  # type: ignore[override]
        return self.student.reach

    @cached_property
    def _learnt(self) -> list[Tensor]:
        return [x for name, x in self.student.named_parameters() if "critics" not in name]

    def extras(self, observations: Any) -> Tensor:
        return self.student.extras(to_tensors(observations))

    def read(self, images: Tensor) -> Tensor:
        return self.student.notice(self.student.strays(images))

    def calibrate(self, rows: Batch) -> None:
        super().calibrate(rows)
        planes = rows["image"][:: max(1, len(rows["image"]) // _CALIBRATION_FRAMES)]
        images, device = self.changes.layout.to_images(planes), self.reach.device
        self.student.calibrate(images.to(device), rows["extras"].to(device), self.changes.epsilon)

    def outputs(self, inputs: Tensor, batch: Sequences) -> tuple[Tensor, list[Any]]:
        student, state = self.student, None
        if student.memory is not None:
            start = student.initial_state()
            state = torch.cat([each.state if each.step else start for each in batch["history"]])
        with mixed_precision(inputs.device):
            outputs, state = student.unroll(inputs, batch["extras"].to(inputs.device), state)
        return outputs, [] if state is None else list(state.detach().split(1))

    def update(self, batch: Sequences, strength: float, progress: float, share: Share) -> Metrics:
        """It is made in pieces that are summed in order, whichever thread had them."""
        rows, count = len(batch["image"]), 1
        wanted = max(2, batch["image"].numel() / _CACHED_PIXELS) if self.reach.is_cpu else 1
        while count < wanted and rows % (4 * count) == 0:
            count *= 2
        pieces = [take(batch, slice(first, None, count)) for first in range(count)]
        found = share(partial(self._learn, strength), pieces, [draw_seed() for _ in pieces])
        losses, *gradients = (sum(others, first) for first, *others in zip(*found, strict=True))
        for weights, gradient in zip(self._learnt, gradients, strict=True):
            weights.grad = gradient / count
        self.optimiser.set_rate(_LEARNING_RATE * min(1.0, 1.5 * (1 - progress)))
        self.optimiser.step(share=share)
        changed_loss, clean_loss = (losses / count).tolist()
        return {"clean_loss": clean_loss, "changed_loss": changed_loss}

    def victim(self) -> HardenedVictim:
        return HardenedVictim(copy.deepcopy(self.student), {}, "the student")

    def fit_critics(self, replay: Replay, written: int) -> None:
        """On the latest of the steps that were `written`, with the weights as they are saved."""
        if not self.student.is_reactive:
            return
        student, device, end = self.student.half_precision(), self.reach.device, len(replay)
        # The buffer is a ring, and the latest steps end where it would write next.
        positions = torch.arange(written - min(end, _CRITIC_STEPS), written) % end

        def features_at(some: Tensor) -> Tensor:
            planes, extras = (to_device(x, device) for x in replay.take(some, *SEEN).values())
            return student.features(self.read(self.changes.layout.to_images(planes)), extras)

        with torch.no_grad():
            features = torch.cat(list(map(features_at, positions.split(self.batch_size))))
            own_actions = student.codec.executed(student.actor(features) * student.reach)
        steps = {key: each.to(device) for key, each in replay.take(positions, *STEP_KEYS).items()}
        fit_critics(student.critics, features, own_actions, steps, len(positions) // 8, _DISCOUNT)

    def _learn(self, strength: float, piece: Sequences, seed: int) -> tuple[Tensor, ...]:
        losses = self.halves(piece, strength, seed)
        return losses.detach(), *torch.autograd.grad(losses.mean(), self._learnt)
