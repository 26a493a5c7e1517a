"""A proposer that learns, within one photo's search, which kinds of change raise the margin."""

from collections.abc import Callable, Sequence

import numpy as np

from adversarial_gym.edits.back_ends.procedural.phrases import (
    KINDS,
    MOST_CLAUSES,
    RUNGS,
    Kind,
    compose_phrase,
    read_phrase,
)
from adversarial_gym.edits.scenario import STRATEGIES, Brief, Trial

Offers = Callable[[np.ndarray], Sequence[Kind]]
_NOISE, _SPREAD, _REFUSAL = 0.3, 0.8, -0.3
_FIRST_RUNGS, _MOST_RUNGS, _TRIALS_TO_A_RUNG = 4, RUNGS * MOST_CLAUSES, 8
_RUNGS_FOR_BACKDROPS, _DRAWS = 9, 20


class HistoryProposer:
    """Thompson sampling from a linear model of the margin. A refused edit counts as a loss.

    It starts mild, grows bolder as the search goes on, and steps back after each refusal.
    """

    name = "procedural, mild first and guided by history"

    def __init__(self, offers: Offers | None = None) -> None:
        self._offers = offers or (lambda photo: KINDS)

    def __call__(self, brief: Brief) -> str:
        if brief.strategy is None:
            return self.draw(brief)
        kinds, history = self._kinds(brief, brief.strategy), brief.history
        refusals = sum(trial.rejection is not None for trial in history)
        rungs = _FIRST_RUNGS + max(0, len(history) // _TRIALS_TO_A_RUNG - refusals // 2)
        if rungs < _RUNGS_FOR_BACKDROPS:  # the likeliest to look pasted
            kinds = [kind for kind in kinds if kind.effect]
        tried = {text for trial in history for _, text in trial.scenario.components}
        for attempt in range(_DRAWS):
            weights = dict(zip(KINDS, _draw_weights(brief), strict=True))
            allowed = min(_MOST_RUNGS, rungs + attempt // 4)
            phrase = compose_phrase({kind: weights[kind] for kind in kinds}, allowed, brief.rng)
            if phrase not in tried:
                break
        return phrase

    def draw(self, brief: Brief) -> str:
        """A random phrase of the brief's strategy, or of any."""
        rng = brief.rng
        kinds = self._kinds(brief, brief.strategy or STRATEGIES[rng.integers(len(STRATEGIES))])
        weights = dict(zip(kinds, rng.standard_normal(len(kinds)), strict=True))
        return compose_phrase(weights, int(rng.integers(_FIRST_RUNGS, _MOST_RUNGS + 1)), rng)

    def _kinds(self, brief: Brief, strategy: str) -> list[Kind]:
        return [kind for kind in self._offers(brief.photo) if kind.strategy == strategy]


def _amounts(trial: Trial) -> list[float]:
    found = {x.kind: x.amount for _, text in trial.scenario.components for x in read_phrase(text)}
    return [found.get(kind, 0.0) for kind in KINDS]


def _draw_weights(brief: Brief) -> np.ndarray:
    rows = np.array([_amounts(trial) for trial in brief.history]).reshape(-1, len(KINDS))
    gains = np.array([trial.margin - brief.clean_margin for trial in brief.history])
    gains = gains / (np.abs(gains).mean() + 1e-12) if len(gains) else gains
    gains[[trial.rejection is not None for trial in brief.history]] = _REFUSAL
    # Fitting to perturbed data draws from the posterior, and needs no factorisation of it.
    start = 0.8 + _SPREAD * brief.rng.standard_normal(len(KINDS))
    noisy = gains + _NOISE * brief.rng.standard_normal(len(gains))
    kernel = rows @ rows.T + (_NOISE / _SPREAD) ** 2 * np.eye(len(gains))
    return start + rows.T @ np.linalg.solve(kernel, noisy - rows @ start)
