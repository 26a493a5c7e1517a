"""Asking the victim about changes to the frames of a rollout."""

import torch
from torch import Tensor

from adversarial_gym.adversaries.collection import Rollout
from adversarial_gym.adversaries.problem import AttackProblem
from adversarial_gym.attacks.clone import Clone
from adversarial_gym.attacks.harm import fill_cells
from adversarial_gym.learning.networks import interleaved

_VALUES_AT_ONCE = 2**20  # more leave a CPU's cache


class Prober:
    """All its tensors are on the CPU. A probe may pass the budget, and never acts in the env."""

    def __init__(self, problem: AttackProblem, clone: Clone, rollout: Rollout) -> None:
        self.problem, self.rollout, self._clone = problem, rollout, clone
        self.shape = clone.mean_image.shape
        """Of a scene."""

    def __len__(self) -> int:
        return len(self.rollout.victim_states)

    def images(self, steps: Tensor, key: str = "clean") -> Tensor:
        """Those of some steps."""
        return self.problem.layout.to_images(interleaved(self.rollout.rows[key][steps]))

    def ask(self, steps: Tensor, images: Tensor, changes: Tensor) -> tuple[Tensor, Tensor]:
        """For `(K, B, values)` changes to the images of `B` steps: as shown, and their answers.

        What is shown was rounded, and clipped to the pixel range.
        """
        layout, rollout, coarsen = self.problem.layout, self.rollout, self._clone.coarsen
        places = torch.arange(len(steps)).repeat(len(changes))
        flat, shown, answers = interleaved(changes.reshape(-1, *self.shape)), [], []
        for piece in torch.arange(len(flat)).split(max(1, _VALUES_AT_ONCE // images[0].numel())):
            own = steps[places[piece]]
            planes = layout.quantise(images[places[piece]].add_(fill_cells(flat[piece], images)))
            states = [rollout.victim_states[step] for step in own.tolist()]
            answers.append(self.problem.ask(planes, rollout.rows["extras"][own], states))
            shown.append(coarsen(layout.to_images(planes)).flatten(1))
        real = torch.cat(shown).view_as(changes) - coarsen(images).flatten(1)
        return real, torch.cat(answers).unflatten(0, changes.shape[:2])
