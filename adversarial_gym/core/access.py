"""Refusing an attack whose victim does not give the access that it needs."""

from adversarial_gym.core.errors import UsageError
from adversarial_gym.core.registry import attacks_allowed_by
from adversarial_gym.core.victim import Access, Victim

_REMEDIES = {
    Access.ACTIONS: "victim=policy",
    Access.SCORES: "Victim(policy, scores=...) as the victim",
    Access.GRADIENTS: "Victim(policy, network=...) or victim_from_module(...) as the victim",
    Access.CRITIC: "a victim that was given network= and critic=",
}


def require_access(attack: str, needs: Access, victim: Victim | None, discrete: bool) -> None:
    has = Access.NONE if victim is None else victim.access(discrete)
    missing = [kind for kind in _REMEDIES if kind in needs and kind not in has]
    if not missing:
        return
    kinds = " and ".join(str(kind.name).lower() for kind in missing)
    remedy = _REMEDIES[missing[-1]]
    if victim is None:
        remedy = f"victim=, for instance {remedy.removeprefix('victim=')}"
    elif not has:
        remedy = "get_state= and set_state= to Victim, so that a probe can be undone"
    raise UsageError(
        f"{attack} needs the victim's {kinds}: pass {remedy}. "
        f"As it is, these attacks apply: {', '.join(attacks_allowed_by(has))}."
    )
