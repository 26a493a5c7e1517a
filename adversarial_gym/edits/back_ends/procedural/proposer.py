"""A proposer that learns, within one photo's search, which kinds of change raise the margin."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from adversarial_gym.edits.back_ends.procedural.kinds import KINDS, Kind
from adversarial_gym.edits.back_ends.procedural.phrases import Clause, read_phrase, write_phrase
from adversarial_gym.edits.scenario import Brief, Trial

Offers = Callable[[np.ndarray], Sequence[Kind] | None]
# A kind's size is both how far it is expected to move the margin, and how much of the photo it
# costs. Changes of texture do over twice as much of each as changes of colour or setting.
_TEXTURE = ("wear", "surface", "shadows", "air", "falling", "framing", "lens", "sensor")
_SIZES = np.array([1 if kind.slot in _TEXTURE else 0.4 for kind in KINDS])
_SPREAD = 0.7  # of a kind's effect on one photo, as a share of its size
_NOISE = 0.15  # of margins about the linear model
_STEEPNESS = 1.5  # several mild changes cost less than one strong one
_FIRST_BOLDNESS = 0.6  # the cost of a whole scenario. The verifier objects from about 1
_TRIALS_TO_DOUBLE = 60
_MOST_BOLDNESS = 1.3
_REFUSAL = 0.3  # how much dearer a kind grows when it is refused at full strength
_TRIAL_ROUNDS = 3  # in which each strategy is tried as if there were no others
_MOST_CLAUSES = 3  # in a phrase
_DRAWS = 20  # for a phrase that has not been tried


class HistoryProposer:
    """Thompson sampling from a linear model of the margin.

    It plans a whole scenario that the verifier could accept, and proposes one strategy's part.
    It starts mild, grows bolder as the search goes on, and uses less of what was refused.
    """

    name = "procedural, mild first and guided by history"

    def __init__(self, offers: Offers = lambda photo: None) -> None:
        self._offers = offers

    def __call__(self, brief: Brief) -> str:
        if brief.strategy is None:
            return self.draw(brief)
        history = brief.history
        own = [
            trial for trial in history if list(dict(trial.scenario.components)) == [brief.strategy]
        ]
        boldness = min(_MOST_BOLDNESS, _FIRST_BOLDNESS * (1 + len(history) / _TRIALS_TO_DOUBLE))
        strategies = {*brief.strategies, brief.strategy}
        if len(own) < _TRIAL_ROUNDS:
            strategies = {brief.strategy}
            # It changes the subject and the background at once, so it says less about either.
            boldness *= (1 + len(own)) / 4 if brief.strategy == "weather" else 1
        amounts = np.array([_amounts(trial) for trial in history]).reshape(-1, len(KINDS))
        refused = amounts[[trial.rejection is not None for trial in history]]
        costs = dict(zip(KINDS, _SIZES * (1 + _REFUSAL * refused.sum(0)), strict=True))
        tried = {text for trial in history for _, text in trial.scenario.components}
        kinds, phrase = self._kinds(brief, *strategies), ""
        for attempt in range(_DRAWS):
            gains = dict(zip(KINDS, _draw_gains(brief, amounts), strict=True))
            plan = _plan({kind: gains[kind] for kind in kinds}, costs, boldness * 1.05**attempt)
            if part := [clause for clause in plan if clause.kind.strategy == brief.strategy]:
                if (phrase := write_phrase(part)) not in tried:
                    break
            elif own:  # the others promise more, and a repeat costs no query
                return max(own, key=lambda trial: trial.margin).scenario.text
        return phrase

    def draw(self, brief: Brief) -> str:
        """A random phrase of the brief's strategy, or of any."""
        rng = brief.rng
        kinds = self._kinds(brief, brief.strategy or str(rng.choice(brief.strategies)))
        costs = dict(zip(KINDS, _SIZES, strict=True))
        gains = {kind: costs[kind] * rng.exponential() for kind in kinds}
        return write_phrase(_plan(gains, costs, rng.uniform(_FIRST_BOLDNESS, _MOST_BOLDNESS)))

    def _kinds(self, brief: Brief, *strategies: str) -> list[Kind]:
        offers = self._offers(brief.photo) or KINDS
        return [kind for kind in offers if kind.strategy in strategies]


def _plan(
    gains: Mapping[Kind, float], costs: Mapping[Kind, float], boldness: float
) -> list[Clause]:
    """Add the rung that gains most for its cost, until the boldness is used up."""
    chosen: dict[str, Clause] = {}

    def next_rung(kind: Kind) -> Clause | None:
        if kind.slot in chosen:
            held = chosen[kind.slot]
            room = held.kind is kind and held.rung < len(kind.words)
            return Clause(kind, held.rung + 1) if room else None
        clauses = sum(each.kind.strategy == kind.strategy for each in chosen.values())
        return Clause(kind, 1) if clauses < _MOST_CLAUSES else None

    def price(clause: Clause) -> float:
        below = clause._replace(rung=clause.rung - 1)
        return costs[clause.kind] * (clause.amount**_STEEPNESS - below.amount**_STEEPNESS)

    while boldness > 0 and (rungs := list(filter(None, map(next_rung, gains)))):
        best = max(rungs, key=lambda each: gains[each.kind] / len(each.kind.words) / price(each))
        if chosen and gains[best.kind] <= 0:
            break
        chosen[best.kind.slot], boldness = best, boldness - price(best)
    return list(chosen.values())


def _amounts(trial: Trial) -> list[float]:
    found = {x.kind: x.amount for _, text in trial.scenario.components for x in read_phrase(text)}
    return [found.get(kind, 0.0) for kind in KINDS]


def _draw_gains(brief: Brief, amounts: np.ndarray) -> np.ndarray:
    gains = np.array([trial.margin - brief.clean_margin for trial in brief.history])
    gains = gains * (amounts @ _SIZES).sum() / (np.abs(gains).sum() or 1)  # scores have no unit
    # Fitting to perturbed data draws from the posterior, and needs no factorisation of it.
    spreads = _SPREAD * np.sqrt(_SIZES)
    start = _SIZES + spreads * brief.rng.standard_normal(len(KINDS))
    noisy = gains + _NOISE * brief.rng.standard_normal(len(gains))
    covariance = amounts * spreads**2
    kernel = covariance @ amounts.T + _NOISE**2 * np.eye(len(gains))
    return start + covariance.T @ np.linalg.solve(kernel, noisy - amounts @ start)
