"""What a student is to stand: the threats that a user names, or the breaks that an audit found."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from adversarial_gym.hardening import natural
from adversarial_gym.playing.engine import Engine
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.stored_files import find_document, read_document
from adversarial_gym.threats.linf import require_change
from adversarial_gym.threats.natural.factors import NATURAL
from adversarial_gym.threats.natural.threat import Natural
from adversarial_gym.threats.patch import Patch
from adversarial_gym.threats.registry import ALL, THREATS
from adversarial_gym.threats.threat import Threat

_USUAL_AREA = 0.02
_OF_A_REPORT = ("layout", "key", "pixel_range", "max_steps", "pictures")  # of its settings
_TAKEN_BY = {"epsilon": "an attack", "area": "patch", "factors": NATURAL, "pictures": NATURAL}


class Demand(NamedTuple):
    """A threat, and the strength of it to stand."""

    threat: Threat
    strength: Any


def read_threat(threat: Any) -> dict[str, Any]:
    """The settings that a name, or a report or its path, stands for."""
    findings = getattr(threat, "findings", None)
    if isinstance(threat, str | os.PathLike) and not _is_named(threat) and os.path.exists(threat):
        findings = read_document(find_document(threat, "report.json"), "audit")
    if findings is None:
        return {"threat": threat}
    name = findings.get("threat", "observation")
    # A strength of nothing says that a threat broke nothing, where `None` asks for the default.
    found: dict[str, Any] = {"threat": name, "epsilon": 0, "area": 0, "changes": []}
    for kind, part in findings.get("parts", {name: findings}).items():
        settings = part.get("settings", {})  # a key of 0 names a Tuple's first entry
        found |= {k: x for k in _OF_A_REPORT if (x := settings.get(k)) or x == 0}
        found |= {"metric": part["metric"]} if "metric" in part else {}
        if kind == NATURAL:
            found["changes"] = natural.changes_of_report(part)
        elif kind == "patch":
            found["area"] = _break(part)
        else:  # what stands a timed attack's ε at every step stands any share of them
            epsilon = _break(part) and (part["epsilon"] if kind == "timed" else _break(part))
            found["epsilon"] = max(found["epsilon"], epsilon)
    return found


def check_threat(settings: Mapping[str, Any], factors: Any) -> None:
    """Refuse a strength that is for another threat, and a report without a break."""
    name, stated = settings["threat"], {**settings, "factors": factors}
    if not _is_named(name):
        raise UsageError(
            f"threat must be one of {(*THREATS, ALL)}, or the report of an audit, not {name!r}."
        )
    for argument, owner in _TAKEN_BY.items():
        if stated[argument] and _kind_of(name) not in (ALL, owner):
            where = owner if argument == "epsilon" else f'threat="{owner}"'
            raise UsageError(f'threat="{name}" takes no {argument}. That is for {where}.')
    if (settings["epsilon"], settings["area"], settings["changes"], factors) == (0, 0, [], None):
        raise UsageError(
            "That audit found no break to harden against. State a strength with epsilon=, area= "
            "or factors=."
        )


def resolve_demands(settings: dict[str, Any], factors: Any, engine: Engine) -> list[Demand]:
    """It adds their strengths to `settings`."""
    testbed, name, demands = engine.testbed, settings["threat"], []

    def asks_for(kind: str, strength: Any) -> bool:
        return _kind_of(name) == kind or (name == ALL and (strength is None or bool(strength)))

    def add(threat: Threat, argument: str, usual: float) -> None:
        stated = usual if settings[argument] is None else settings[argument]
        settings[argument] = require_change(threat.check(stated))
        demands.append(Demand(threat, settings[argument]))

    if testbed.scene is not None and name not in (NATURAL, ALL):
        raise UsageError('scene= is for threat="natural", on envs that are not batched.')
    image = testbed.image(engine.envs)
    if asks_for("an attack", settings["epsilon"]):
        kind = THREATS["observation" if name in (ALL, "timed") else name]
        add(kind(image), "epsilon", kind.usual[-1])
    if asks_for("patch", settings["area"]):
        add(Patch(image), "area", _USUAL_AREA)
    if asks_for(NATURAL, factors or settings["changes"]):
        threat = testbed.threat(Natural, engine.envs)
        assert isinstance(threat, Natural)
        changes = natural.resolve_changes(settings["changes"], factors, threat, engine.envs)
        settings["changes"] = changes
        demands += [Demand(threat, change) for change in changes]
    return demands


def _is_named(threat: Any) -> bool:
    return threat in (*THREATS, ALL)


def _kind_of(name: str) -> str:
    return name if name in ("patch", NATURAL, ALL) else "an attack"


def _break(findings: Mapping[str, Any]) -> float:
    """The mildest strength that is confirmed to break the agent, or else that may."""
    ladder, beyond = (
        each.get("white_box") or each.get("black_box") or {}
        for each in (findings, findings.get("beyond") or {})
    )
    return ladder.get("breaks_at") or beyond.get("breaks_at") or min(ladder.get("undecided") or [0])
