"""No audit of a toy whose answer is known says less than the release did, or something else.

`python tests/promises/test_released_verdicts.py`, with `tests` on the path, writes the record.
"""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from stored_kinds import NewestLampReader, stacked_lamps
from toys import (
    Bands,
    LampReader,
    Lamps,
    band_policy,
    band_victim,
    lamp_policy,
    lamp_victim,
)

import adversarial_gym as ag

RECORD = Path(__file__).parents[1] / "stored/verdicts.json"
SHORT = partial(Bands, length=4)
audit = partial(ag.audit, workers=0, progress=False)
attack = partial(audit, env_steps=200, episodes=2, budget=0.25)


class LingeringLampReader(LampReader):
    """A tenth of its last scores stays, which changes no clean answer."""

    def forward(self, pixels, state):
        scores = super().forward(pixels) + (0 if state is None else 0.1 * state)
        return scores, scores


def levels(*each):
    return [level / 255 for level in each]


# Bands flip above half of their lead of 6 levels, and lamps above half of their 10.
AUDITS = {
    "white-box": lambda: attack(SHORT, band_victim()),
    "black-box": lambda: attack(SHORT, band_policy, epsilons=levels(1, 8)),
    "continuous": lambda: attack(
        partial(Lamps, False, 4), lamp_victim(False), epsilons=levels(1, 8)
    ),
    "recurrent": lambda: attack(
        partial(Lamps, length=4),
        ag.victim_from_module(LingeringLampReader(), "q-values"),
        attacks=["pgd"],
        epsilons=levels(2, 8),
    ),
    "camera": lambda: attack(
        stacked_lamps,
        ag.victim_from_module(NewestLampReader(), "q-values"),
        threat="camera",
        epsilons=levels(4, 8),
    ),
    "dead gradients": lambda: attack(SHORT, band_victim(torch.round), epsilons=levels(8)),
    "survivor": lambda: attack(
        partial(Bands, lead=40, length=4), band_victim(), epsilons=levels(8)
    ),
    "no advantage": lambda: attack(SHORT, lambda observation: 0, epsilons=levels(8)),
    "natural, bands": lambda: audit(
        SHORT, band_policy, threat="natural", factors=["delay", "exposure"]
    ),
    "natural, lamps": lambda: audit(
        partial(Lamps, length=4), lamp_policy, threat="natural", factors=["delay", "blur"]
    ),
}


def verdict(report):
    """A bracket for each access, or for each direction of each factor."""
    found = report.findings
    brackets = {access: found.get(access) for access in ("black_box", "white_box")}
    for name, factor in found.get("factors", {}).items():
        brackets |= {f"{name} {i}": each for i, each in enumerate(factor["directions"])}
    return {"has_advantage": found["has_advantage"]} | {
        name: {end: each[end] for end in ("survives", "breaks_at")}
        for name, each in brackets.items()
        if each
    }


@pytest.mark.filterwarnings("ignore::adversarial_gym.AttackWarning")
@pytest.mark.parametrize("name", AUDITS)
def test_no_bracket_is_looser_or_contradicts_the_record(name):
    then, now = json.loads(RECORD.read_text())[name], verdict(AUDITS[name]())
    advantage = then.pop("has_advantage")
    assert now.pop("has_advantage") == advantage
    if not advantage:
        assert not any(end for bracket in now.values() for end in bracket.values())
        return
    for about, bracket in then.items():
        neutral = 1 if about.startswith("exposure") else 0
        (survived, broke), (survives, breaks) = (
            [None if x[end] is None else abs(x[end] - neutral) for end in ("survives", "breaks_at")]
            for x in (bracket, now[about])
        )
        seen = f"{about} was {bracket}, and is {now[about]}"
        if survived is not None:
            assert survives is not None, seen
            assert survives >= survived, seen
            assert breaks is None or breaks > survived, seen
        if broke is not None:
            assert breaks is not None, seen
            assert breaks <= broke, seen
            assert survives is None or survives < broke, seen


if __name__ == "__main__":
    verdicts = {name: verdict(call()) for name, call in AUDITS.items()}
    RECORD.write_text(json.dumps(verdicts, indent=1) + "\n")
