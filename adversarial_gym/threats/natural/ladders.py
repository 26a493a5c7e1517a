"""From the factors that a user names to ladders of strengths, and from strengths to words."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.layout import ImageLayout
from adversarial_gym.threats.natural.factors import Factor, find_factor
from adversarial_gym.threats.threat import Ladder

_MOST_STRENGTHS = 64
_FAIR_SHIFT = 0.2  # of the image's shorter side


def choose_ladders(asked: Any, table: Mapping[str, Factor], image: ImageLayout) -> list[Ladder]:
    """Those of the factors that are asked for, or else of all. Each is named after its factor."""
    if not isinstance(asked, Mapping | list | tuple | None) or (asked is not None and not asked):
        raise UsageError(
            f'factors takes names, such as ["blur"], or strengths, such as {{"exposure": [0.7]}}, '
            f"not {asked!r}."
        )
    ladders = []
    for name in table if asked is None else dict.fromkeys(asked):
        factor = find_factor(name, table)
        if (stated := asked[name] if isinstance(asked, Mapping) else None) is not None:
            ladders += _stated_ladders(factor, stated)
            continue
        most = max(1, _FAIR_SHIFT * min(image.shape[1:])) if name == "shift" else np.inf
        ladders += [
            Ladder(name, [factor.check(each) for each in ladder if factor.size(each) <= most])
            for ladder in factor.ladders
        ]
    return ladders


def describe(arguments: Mapping[str, Any]) -> str:
    """Such as "exposure 0.85 with 2° of rotation"."""
    phrases = {
        "rotation": "{}° of rotation",
        "shift": "a shift of {} pixels",
        "delay": "a delay of {}",
        "distractors": "a scene with {} distractor" + "s" * (arguments.get("distractors") != 1),
    }
    first, *others = (
        phrases.get(name, name.replace("_", " ") + " {}").format(tuple(x) if np.ndim(x) else x)
        for name, x in arguments.items()
    )
    return " with ".join([first, " and ".join(others)]) if others else first


def _stated_ladders(factor: Factor, stated: Any) -> list[Ladder]:
    one = not isinstance(stated, list | tuple | np.ndarray) or (
        np.ndim(factor.neutral) and len(stated) and not np.ndim(stated[0])
    )
    strengths = set(map(factor.check, [stated] if one else stated)) - {factor.neutral}
    if not 1 <= len(strengths) <= _MOST_STRENGTHS:
        raise UsageError(
            f"{factor.name} takes from 1 to {_MOST_STRENGTHS} strengths other than its neutral "
            f"{factor.neutral}."
        )
    ordered, ways = sorted(strengths, key=factor.size), set(map(factor.direction, strengths))
    return [
        Ladder(factor.name, [each for each in ordered if factor.direction(each) == way])
        for way in sorted(ways)
    ]
