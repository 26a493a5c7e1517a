"""A proposer that learns, within one photo's search, which words raise the margin."""

import numpy as np

from adversarial_gym.edits.back_ends.procedural.editor import BY_STRATEGY, PHRASES, draw_instruction
from adversarial_gym.edits.scenario import Brief, Trial

_TRAITS = sorted({(p.strategy, str(trait)) for p in PHRASES.values() for trait in p.arguments})
_COLUMNS = {trait: column for column, trait in enumerate(_TRAITS)}
_NOISE, _REFUSAL, _BOLDNESS = 0.5, -0.3, 0.7


def _traits(texts: list[str]) -> np.ndarray:
    """A row that marks the words of these phrases. Its last entry is their total amount."""
    row = np.zeros(len(_TRAITS) + 1)
    for phrase in (PHRASES[text] for text in texts if text in PHRASES):
        row[[_COLUMNS[phrase.strategy, str(trait)] for trait in phrase.arguments]] = 1
        row[-1] += next((each for each in phrase.arguments if isinstance(each, float)), 0.8)
    return row


_ROWS = {name: np.stack([_traits([p.text]) for p in group]) for name, group in BY_STRATEGY.items()}


class HistoryProposer:
    """Thompson sampling from a linear model of the margin. A refused edit counts as a loss.

    For the strategy that won the last round, it proposes a variant of the winner.
    """

    name = "procedural, guided by history"

    def __call__(self, brief: Brief) -> str:
        if brief.strategy is None:
            return draw_instruction(None, brief.rng)
        phrases, rows = BY_STRATEGY[brief.strategy], _ROWS[brief.strategy]
        tried = {text for trial in brief.history for text in _texts(trial)}
        promise = rows @ _draw_weights(brief) - 1e3 * np.array([p.text in tried for p in phrases])
        winner = next((trial for trial in reversed(brief.history) if trial.won), None)
        if winner is not None:  # other strategies share no words with it
            promise += 1e2 * (rows[:, :-1] @ _traits(_texts(winner))[:-1] >= 1)
        return phrases[int(promise.argmax())].text


def _draw_weights(brief: Brief) -> np.ndarray:
    prior = np.append(np.zeros(len(_TRAITS)), 1.0)
    rows = np.array([_traits(_texts(trial)) for trial in brief.history]).reshape(-1, len(prior))
    gains = np.array([trial.margin - brief.clean_margin for trial in brief.history])
    gains = gains / (np.abs(gains).mean() + 1e-12) if len(gains) else gains
    gains[[trial.rejection is not None for trial in brief.history]] = _REFUSAL
    # Fitting to perturbed data draws from the posterior, and needs no factorisation of it.
    start = prior + _BOLDNESS * 0.5 * brief.rng.standard_normal(len(prior))
    noisy = gains + _BOLDNESS * _NOISE * brief.rng.standard_normal(len(gains))
    kernel = rows @ rows.T + (_NOISE / 0.5) ** 2 * np.eye(len(gains))
    return start + rows.T @ np.linalg.solve(kernel, noisy - rows @ start)


def _texts(trial: Trial) -> list[str]:
    return [instruction for _, instruction in trial.scenario.components]
