"""The ladders of a stored report or comparison, as scales of strengths that its rows lie on."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from adversarial_gym.attacks.registry import CONTROLS
from adversarial_gym.threats.natural.threat import Natural
from adversarial_gym.threats.registry import THREATS
from adversarial_gym.threats.threat import Threat

Findings = Mapping[str, Any]
ACCESSES = {"black_box": "Black-box", "white_box": "White-box"}


class _Unregistered(Threat):
    summary = "it is not registered here, so what it does to {images} is unknown"
    symbol = "strength"


class Scale(NamedTuple):
    """The strengths of an attack, or those of one natural factor."""

    threat: type[Threat]
    name: str
    """Its argument in the gate."""
    title: str
    neutral: Any

    def describe(self, strength: Any) -> str:
        """A strength as people write it."""
        return self.threat.describe(strength if self.threat.chosen else {self.name: strength})

    def size(self, strength: Any) -> float:
        """How far a strength lies from the neutral one."""
        return float(np.sum(np.abs(np.subtract(strength, self.neutral))))

    def direction(self, strength: Any) -> tuple[float, ...]:
        """Strengths on one ladder share it."""
        return tuple(np.ravel(np.sign(np.subtract(strength, self.neutral))))

    def ladders(self, rows: Iterable[Findings]) -> dict[tuple, list[tuple[Any, Findings]]]:
        """For each direction, the rows that vary this alone and their strengths, mildest first."""
        rungs = []
        for row in rows:
            arguments = row.get("arguments") or {self.threat.argument: row["epsilon"]}
            if list(arguments) == [self.name]:
                rungs.append((arguments[self.name], row))
        found: dict[tuple, list[tuple[Any, Findings]]] = {}
        for strength, row in sorted(rungs, key=lambda rung: self.size(rung[0])):
            found.setdefault(self.direction(strength), []).append((strength, row))
        return found


def threat_of(found: Findings) -> type[Threat]:
    """A report opens even where its threat is not registered."""
    return THREATS.get(found["threat"], _Unregistered if any(map(found.get, ACCESSES)) else Natural)


def is_control(row: Findings) -> bool:
    """Whether it is untrained. Older reports tell only by its name."""
    return row.get("control", row.get("attack") in CONTROLS)


def widest_bracket(found: Findings) -> Findings:
    """That of the most access, which counts every attack."""
    return found["white_box"] or found["black_box"]


def broken_beyond(found: Findings) -> Findings | None:
    """What broke the agent past the end of its ladder."""
    beyond = found.get("beyond")
    return beyond and (beyond.get("white_box") or beyond["black_box"])["broken_by"]


def scales_of(found: Findings) -> list[Scale]:
    """Those of a report, or of one agent in a comparison."""
    if (threat := threat_of(found)).chosen:
        return [Scale(threat, threat.argument, threat.symbol, 0)]
    factors = found["factors"].items()
    return [Scale(threat, name, f"{name}, {x['unit']}", x["neutral"]) for name, x in factors]
