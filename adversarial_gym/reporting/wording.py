"""An audit's findings in plain sentences."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from adversarial_gym.attacks.registry import CONTROLS
from adversarial_gym.reporting.scales import ACCESSES, Findings, threat_of

_CAVEAT = (
    "Surviving these attacks is no proof of robustness: a stronger one may exist, and so may a "
    "failure too rare to show in these episodes."
)
_LADDERS_END = "Each ladder ends where the task would be unfair to anyone."
_NO_VERDICT = "No verdict: the agent has no clear advantage over a random policy to lose."


def verdict(found: Findings) -> list[str]:
    """The brackets, what they rest on, and what they leave open."""
    threat = threat_of(found)
    if not found["has_advantage"]:
        lines = [_NO_VERDICT]
    elif threat.chosen:
        lines = [_bracket(found, access) for access in reversed(ACCESSES) if found[access]]
    else:
        lines = [_weak_points(found), *_unbroken_factors(found), *_combination(found)]
    summary = threat.summary.format(images=" and ".join(found["attacked"]))
    spared = f" Not attacked: {', '.join(found['not_attacked'])}." if found["not_attacked"] else ""
    lines.append(f"Threat model ({found['threat']}): {summary}.{spared}")
    if threat.chosen and found["white_box"] is None:
        lines.append(_without_gradients(found))
    return [*lines, _baselines(found), *_beyond(found)]


def brief_verdict(agent: Findings) -> str:
    """The verdict on one agent of a comparison."""
    threat, sentences = threat_of(agent), [f"earns {agent['rows'][0]['mean']:.4g} unchanged."]
    if not agent["has_advantage"]:
        sentences.append(_NO_VERDICT)
    elif threat.chosen:
        tested = (access for access in reversed(ACCESSES) if agent[access])
        sentences += [
            f"{ACCESSES[x]}: {ends(agent[x], threat.describe) or 'undecided'}." for x in tested
        ]
    else:
        sentences.append(_weak_points(agent))
    return " ".join(sentences)


def ends(bracket: Findings, describe: Callable[[Any], str]) -> str:
    """Such as "survives 2/255 and breaks at 4/255"."""
    words = (("survives", bracket["survives"]), ("breaks at", bracket["breaks_at"]))
    return " and ".join(f"{word} {describe(end)}" for word, end in words if end is not None)


def plain(strength: Any) -> str:
    """A factor's strength as a wrapper takes it."""
    return str(tuple(strength) if np.ndim(strength) else strength)


def title(found: Findings, row: Findings) -> str:
    """A natural change, or an attack and its strength."""
    return row.get("sentence") or f"{row['label']} at {threat_of(found).describe(row['epsilon'])}"


def doubts(found: Findings) -> list[str]:
    """Failures, and then warnings."""
    failures = [
        f"{title(found, each) if each['epsilon'] else each['label']} failed: {each['problem']}"
        for each in found["failures"]
    ]
    return [*failures, *found["warnings"]]


def notes(found: Findings) -> list[str]:
    """The small print."""
    threat, settings, left_out = threat_of(found), found["settings"], found.get("left_out", {})
    lines = [_CAVEAT if threat.chosen else _LADDERS_END]
    for reason in dict.fromkeys(left_out.values()):
        names = (name for name in left_out if left_out[name] == reason)
        lines.append(f"Left out, since {reason}: {', '.join(names)}.")
    lines += [
        f"{label} was trained beforehand, at {threat.describe(given['epsilon'])} against "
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


def _baselines(found: Findings) -> str:
    clean, random = found["clean"]["mean"], found["random"]["mean"]
    line = f"Unattacked, the agent earns {clean:.4g}, and a random policy {random:.4g}."
    if not (controls := [row for row in found["rows"] if row.get("attack") in CONTROLS]):
        return line
    worst = min(controls, key=lambda row: (-row["epsilon"], row["paired_mean"]))
    control = f"The strongest untrained control, {title(found, worst)}"
    return f"{line} {control}, leaves {worst['paired_mean']:.4g}."


def _weak_points(found: Findings) -> str:
    breaks = (
        {k: x["breaks_at"]} for k, x in found["factors"].items() if x["breaks_at"] is not None
    )
    if named := "; ".join(map(threat_of(found).describe, breaks)):
        return f"Half of the agent's advantage is lost, weakest point first, at: {named}."
    return "No single natural change was confirmed to take half of the agent's advantage."


def _unbroken_factors(found: Findings) -> Iterator[str]:
    failed = {word.partition("=")[0] for x in found["failures"] for word in x["label"].split()}
    suspected, standing = [], []
    for name, factor in found["factors"].items():
        if factor["rung"] or name in failed:
            continue
        if factor["suspected_at"] is not None:
            suspected.append(threat_of(found).describe({name: factor["suspected_at"]}))
        else:
            harshest = (plain(each["ladder"][-1]) for each in factor["directions"])
            standing.append(f"{name} ({', '.join(harshest)})")
    if suspected:
        yield f"Undecided: {'; '.join(suspected)}. {_more_budget(found)}"
    if standing:
        yield f"No break was found up to the ends of these ladders: {'; '.join(standing)}."


def _combination(found: Findings) -> Iterator[str]:
    if row := found["combination"]:
        arguments = ", ".join(f"{name}={plain(each)}" for name, each in row["arguments"].items())
        yield (
            f"Though each seemed harmless alone, {row['sentence']} breaks it, leaving "
            f"{row['paired_mean']:.4g}. Replay it with NaturalShiftWrapper(env, {arguments})."
        )
    elif found["combinations_tried"]:
        yield f"No break was found among {found['combinations_tried']} combinations."


def _more_budget(found: Findings) -> str:
    more = f"{4 * found['settings']['budget']:g}"
    return f"More work may settle it: budget={more} (--budget {more})."


def _bracket(found: Findings, access: str) -> str:
    name, bracket, threat = ACCESSES[access], found[access], threat_of(found)
    symbol, describe = threat.symbol, threat.describe
    parts = []
    if bracket["survives"]:
        asked = found["settings"]["attacks"] is not None and not found["settings"]["given"]
        only = asked and set(found["settings"]["attacks"]) <= set(CONTROLS)
        tried = "the untrained controls alone, which says little" if only else "the attacks tried"
        episodes = f"({bracket['survival_episodes']} episodes)"
        parts.append(
            f"survives {symbol} = {describe(bracket['survives'])} under {tried} {episodes}"
        )
    if case := bracket["broken_by"]:
        parts.append(
            f"breaks at {symbol} = {describe(bracket['breaks_at'])}, where {case['label']} takes "
            f"more than half of its advantage and leaves {case['mean']:.4g} "
            f"({case['episodes']} episodes)"
        )
    sentence = f"{name}: the agent {', and '.join(parts)}." if parts else f"{name}: no verdict."
    if not (rungs := bracket["undecided"]):
        return sentence
    worst = next((each for each in bracket["worst"] if each["epsilon"] == rungs[-1]), None)
    seen = f"; the worst seen there is {worst['mean']:.4g}, under {worst['label']}" if worst else ""
    undecided = ", ".join(map(describe, rungs))
    return f"{sentence} Undecided: {undecided}{seen}. {_remedy(found, access)}"


def _remedy(found: Findings, access: str) -> str:
    if found.get("migrated_from") == 1:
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
    return _more_budget(found)


def _without_gradients(found: Findings) -> str:
    weak = "No gradients were used, and surviving without them is weak evidence."
    if "gradients" in found["access"]:
        return f"{weak} Add pgd to the attacks, or leave them unnamed."
    how = "Pass victim_from_module(module, ...), Victim(policy, network=...) or an SB3 model"
    if not found["access"]:
        how += ", with get_state= and set_state= so that the agent can be probed at all"
    return f"{weak} {how}."


def _beyond(found: Findings) -> list[str]:
    if not (beyond := found.get("beyond")):
        return []
    describe, rows = threat_of(found).describe, beyond["rows"]
    if case := (beyond.get("white_box") or beyond["black_box"])["broken_by"]:
        strength = describe(case["attack_epsilon"])
        return [f"Beyond the usual range, {case['label']} breaks it at {strength}."]
    harshest = max((row["epsilon"] for row in rows), default=found["epsilons"][-1])
    line = f"Beyond the usual range, a brief search confirmed no break up to {describe(harshest)}."
    worst = min(rows, key=lambda row: row["paired_mean"], default=None)
    if worst is not None and worst["paired_mean"] < found["threshold"]:
        line += (
            f" It may well break there: {worst['label']} left {worst['paired_mean']:.4g} at "
            f"{describe(worst['epsilon'])}, over {len(worst['episodes'])} episodes."
        )
    return [line]
