"""An audit's findings in plain sentences."""

from collections.abc import Mapping
from typing import Any

from adversarial_gym.attacks.registry import CONTROLS
from adversarial_gym.threats.linf import levels

ACCESSES = ("black_box", "white_box")
CAVEAT = (
    "Surviving these attacks is no proof of robustness: a stronger one may exist, and so may a "
    "failure too rare to show in these episodes."
)
Findings = Mapping[str, Any]
_THREATS = {
    "observation": "anew at each step, in the whole frame stack",
    "camera": "once, at the camera, before frames are stacked",
}


def verdict(found: Findings) -> list[str]:
    """The brackets, what they rest on, and what they leave open."""
    lines = [_bracket(found, access) for access in reversed(ACCESSES) if found[access]]
    spared = f" Not attacked: {', '.join(found['not_attacked'])}." if found["not_attacked"] else ""
    lines.append(
        f"Threat model ({found['threat']}): each pixel of {' and '.join(found['attacked'])} may "
        f"change by up to ε, {_THREATS[found['threat']]}.{spared}"
    )
    if found["white_box"] is None:
        lines.append(_without_gradients(found))
    controls = [row for row in found["rows"] if row["attack"] in CONTROLS]
    if controls:
        worst = min(controls, key=lambda row: (-row["epsilon"], row["paired_mean"]))
        lines.append(
            f"{baselines(found)} At {levels(worst['epsilon'])}, the strongest untrained control, "
            f"{worst['attack']}, leaves {worst['paired_mean']:.4g}."
        )
    return [*lines, *_beyond(found)]


def baselines(found: Findings) -> str:
    """The two ends of the advantage."""
    clean, random = found["clean"]["mean"], found["random"]["mean"]
    return f"Unattacked, the agent earns {clean:.4g}, and a random policy {random:.4g}."


def doubts(found: Findings) -> list[str]:
    """Failures, and then warnings."""
    failures = [
        f"{each['label']} failed"
        + (f" at {levels(each['epsilon'])}" if each["epsilon"] else "")
        + f": {each['problem']}"
        for each in found["failures"]
    ]
    return [*failures, *found["warnings"]]


def notes(found: Findings) -> list[str]:
    """The small print."""
    settings = found["settings"]
    lines = [
        f"{label} was trained beforehand, at {levels(given['epsilon'])} against "
        f"{given['victim']}. If that is another agent, it is only a transfer attack."
        for label, given in settings["given"].items()
        if "victim" in given
    ]
    if settings["max_steps"]:
        lines.append(f"Episodes were cut off after {settings['max_steps']} steps.")
    if found["inherited"]:
        lines.append(f"Taken from the unfinished run folder: {', '.join(found['inherited'])}.")
    return lines


def explain(why: Findings) -> list[str]:
    """One failed episode."""
    timeline, lines = why["timeline"], []
    returns = f"{timeline['return'][-1]:.4g} instead of {timeline['clean_return'][-1]:.4g}"
    span = f"the first {why['length']} steps of seed" if why["cut"] else "seed"
    lines.append(f"Under {why['title']}, {span} {why['seed']} earned {returns}.")
    if why["diverged"] is None:
        return [*lines, "The agent cannot be probed, so what it would have done is unknown."]
    if why["first_divergence"] is None:
        return [*lines, "No single action moved far from the one for the clean frame."]
    lines.append(
        f"On {why['diverged']:.0%} of the steps, from step {why['first_divergence']} on, it acted "
        "otherwise than it would have on the clean frame."
    )
    for swap in why["instead"][:3]:
        part = "" if swap["part"] is None else f" in part {swap['part']}"
        did = f"took {swap['taken']} instead of {swap['wanted']}"
        if swap["dimension"] is not None:
            did = (
                f"set dimension {swap['dimension']} to about {swap['taken']:.2g} instead of "
                f"{swap['wanted']:.2g}"
            )
        lines.append(f"On {swap['share']:.0%} it {did}{part}.")
    return lines


def more_budget(found: Findings) -> str:
    """What would settle an open question."""
    more = f"{4 * found['settings']['budget']:g}"
    return f"More work may settle it: budget={more} (--budget {more})."


def _bracket(found: Findings, access: str) -> str:
    name, bracket = access.replace("_", "-").capitalize(), found[access]
    if not found["has_advantage"]:
        return f"{name}: no verdict, since the agent has no clear advantage to lose."
    parts = []
    if bracket["survives"]:
        asked = found["settings"]["attacks"] is not None and not found["settings"]["given"]
        only = asked and set(found["settings"]["attacks"]) <= set(CONTROLS)
        tried = "the untrained controls alone, which says little" if only else "the attacks tried"
        episodes = f"({bracket['survival_episodes']} episodes)"
        parts.append(f"survives ε = {levels(bracket['survives'])} under {tried} {episodes}")
    if case := bracket["broken_by"]:
        parts.append(
            f"breaks at ε = {levels(bracket['breaks_at'])}, where {case['label']} takes more than "
            f"half of its advantage and leaves {case['mean']:.4g} ({case['episodes']} episodes)"
        )
    sentence = f"{name}: the agent {', and '.join(parts)}." if parts else f"{name}: no verdict."
    if not (rungs := bracket["undecided"]):
        return sentence
    worst = next((each for each in bracket["worst"] if each["epsilon"] == rungs[-1]), None)
    seen = f"; the worst seen there is {worst['mean']:.4g}, under {worst['label']}" if worst else ""
    return f"{sentence} Undecided: {', '.join(map(levels, rungs))}{seen}. {_remedy(found, access)}"


def _remedy(found: Findings, access: str) -> str:
    if "migrated_from" in found:
        return "Audit it again to settle it."
    if found["failures"]:
        return "Fix what failed, below, to settle it."
    real = [row for row in found["rows"] if row["attack"] not in CONTROLS]
    if real and not any(row["linf"] for row in real):
        return "The attacks changed no pixel: name another to settle it."
    if found["settings"]["attacks"] is not None and not any(
        access == "white_box" or not row["white_box"] for row in real
    ):
        return "Only the untrained controls ran: name a stronger attack to settle it."
    return more_budget(found)


def _without_gradients(found: Findings) -> str:
    weak = "No gradients were used, and surviving without them is weak evidence."
    if "gradients" in found["access"]:
        return f"{weak} Add pgd to the attacks, or leave them unnamed."
    how = "Pass victim_from_module(module, ...), Victim(policy, network=...) or an SB3 model"
    if not found["access"]:
        how += ", with get_state= and set_state= so that the agent can be probed at all"
    return f"{weak} {how}."


def _beyond(found: Findings) -> list[str]:
    if not found["beyond"]:
        return []
    case = (found["beyond"].get("white_box") or found["beyond"]["black_box"])["broken_by"]
    if case is None:
        line = "Beyond the usual range, a brief search confirmed no break up to 32/255."
        worst = min(found["beyond"]["rows"], key=lambda row: row["paired_mean"], default=None)
        if worst is not None and worst["paired_mean"] < found["threshold"]:
            line += (
                f" It may well break there: {worst['label']} left {worst['paired_mean']:.4g} at "
                f"{levels(worst['epsilon'])}, over {len(worst['episodes'])} episodes."
            )
        return [line]
    return [
        f"Beyond the usual range, {case['label']} breaks it at {levels(case['attack_epsilon'])}."
    ]
