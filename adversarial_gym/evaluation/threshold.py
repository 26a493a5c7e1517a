"""The floor: what an agent would get without its eyes. It breaks half way down to that."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from adversarial_gym.evaluation.statistics import t_interval
from adversarial_gym.playing.outcomes import Episode

FLOORS = {"random": "a random policy", "blind": "its own actions in random order", "zero": "zero"}
_CLEAR_GAP = 0.1  # of the clean score, or of its lead over a random policy if that is less
_HABITS = 64  # actions from each clean episode


def habits_in(episode: Episode) -> list[Any]:
    """A sample of its actions, for the blind policy to draw from."""
    chosen = np.random.default_rng(0).permutation(episode.length)[:_HABITS]
    return [episode.actions[step] for step in chosen]


def choose_floor(
    clean: Sequence[float], random: Sequence[float], blind: Sequence[float]
) -> tuple[str, bool]:
    """The highest that lies clearly below the clean scores, and whether a higher one still might.

    All three are from the same seeds. One costly action sinks a random policy, and then the others
    say more.

    >>> choose_floor([20, 20], [-60, -70], [10, 10]), choose_floor([20, 20], [-60, -70], [20, 20])
    (('blind', False), ('zero', False))
    """
    gap = _CLEAR_GAP * max(0, min(abs(fmean(clean)), fmean(clean) - fmean(random)))
    clear, likely = {"random": fmean(random)}, []
    for name, scores in (("zero", [0.0] * len(clean)), ("blind", blind)):
        leads = [own - floor for own, floor in zip(clean, scores, strict=True)]
        if (t_interval(leads) or leads)[0] > gap:
            clear[name] = fmean(scores)
        elif fmean(leads) > gap:
            likely.append(fmean(scores))
    floor = max(clear, key=clear.__getitem__)
    return floor, any(each > clear[floor] for each in likely)
