"""The best candidate that a search has seen for each image."""

import torch
from torch import Tensor


class Best:
    def __init__(self, candidates: Tensor) -> None:
        self.candidates = candidates.detach()
        self.scores = candidates.new_full((len(candidates),), -torch.inf)

    def offer(self, candidates: Tensor, scores: Tensor) -> Tensor:
        """Returns which were kept. Ties go to the newcomer, so a search can cross a plateau."""
        kept = scores >= self.scores
        self.scores = torch.where(kept, scores.detach(), self.scores)
        self.candidates = choose(kept, candidates.detach(), self.candidates)
        return kept


def choose(rows: Tensor, if_true: Tensor, otherwise: Tensor) -> Tensor:
    if rows.all():
        return if_true
    return torch.where(rows[:, None, None, None], if_true, otherwise) if rows.any() else otherwise
