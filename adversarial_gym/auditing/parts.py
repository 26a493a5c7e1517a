"""From a call's settings to the audit of each threat that it asks for, checked before any work."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

from adversarial_gym.auditing import natural, patch, strategy, timed
from adversarial_gym.auditing.audits import Audit
from adversarial_gym.auditing.jobs import Context
from adversarial_gym.auditing.settings import Settings
from adversarial_gym.playing.engine import Engine
from adversarial_gym.reporting.gate import Gate
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.threats.registry import ALL, ALL_THREATS, threat_class

_OF_ATTACKS = ("epsilons", "attacks", "given")
_TAKES = {
    "observation": (*_OF_ATTACKS, "fid", "preset"),  # and so does any threat that is not listed
    "patch": ("areas", "place"),
    "timed": (*_OF_ATTACKS, "shares"),
    "natural": ("factors", "pictures"),
}
_PREPARE = {"patch": patch.prepare, "timed": timed.prepare}


def threats_in(name: str) -> Sequence[str]:
    """Those that `threat=` stands for."""
    return ALL_THREATS if name == ALL else [name]


def settings_for(threat: str, settings: Settings) -> Settings:
    """Without those of other threats. An audit of only this one refuses them."""
    usual, own = vars(Settings.of()), _TAKES.get(threat, _TAKES["observation"])
    foreign = {name for names in _TAKES.values() for name in names if name not in own}
    stated = sorted(name for name in foreign if getattr(settings, name) not in (usual[name], []))
    if stated and settings.threat != ALL:
        owner = next(name for name in _TAKES if stated[0] in _TAKES[name])
        what = "attacks" if stated[0] == "given" else stated[0]
        raise UsageError(f'threat="{threat}" takes no {what}. That is for threat="{owner}".')
    if threat == "timed" and settings.threat == ALL and settings.epsilons:
        settings = replace(settings, epsilons=[max(settings.epsilons)])
    return replace(settings, threat=threat, **{name: usual[name] for name in foreign})


def reaching(gates: Sequence[Gate], stated: Mapping[str, Any]) -> dict[str, Any]:
    """The ladders, with the gates' strengths or factors added where they lack them."""
    kinds = list(map(threat_class, threats_in(stated.get("threat", "observation"))))
    chosen, ladders = {kind.argument: kind for kind in kinds if kind.chosen}, dict[str, Any]()
    factors, new_factors = stated.get("factors") or {}, dict[str, list[Any]]()
    for name, strength in (pair for gate in gates for pair in gate.strengths.items()):
        if name in chosen:
            ladder = list(ladders.get(f"{name}s") or stated.get(f"{name}s") or chosen[name].usual)
            if not any(isinstance(strength, Real) and math.isclose(strength, x) for x in ladder):
                ladders[f"{name}s"] = [*ladder, strength]
        elif name == "epsilon" or all(kind.chosen for kind in kinds):
            takes = " or ".join(chosen) or 'a dict such as {"exposure": 0.7}'
            raise UsageError(f"Under this threat, at takes {takes}, and no {name}.")
        elif name not in factors and (factors or len(kinds) == 1):  # "all" keeps every factor
            new_factors.setdefault(name, []).append(strength)
    own = factors if isinstance(factors, Mapping) else dict.fromkeys(factors)
    return ladders | ({"factors": {**own, **new_factors}} if new_factors else {})


def prepare(context: Context, engine: Engine, gates: Sequence[Gate]) -> Audit:
    """The audit of the context's threat, before any of its work."""
    if not context.threat.chosen:
        return natural.prepare(context, engine, gates)
    return _PREPARE.get(context.settings.threat, strategy.prepare)(context, engine)
