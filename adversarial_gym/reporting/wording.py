"""An audit's findings in plain sentences."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import takewhile
from operator import ne
from typing import Any

import numpy as np

from adversarial_gym.attacks.registry import CONTROLS
from adversarial_gym.evaluation.numbers import amount, episodes, figures, number, out_of_clean
from adversarial_gym.evaluation.threshold import FLOORS
from adversarial_gym.reporting.scales import (
    ACCESSES,
    Findings,
    broken_beyond,
    threat_of,
    widest_bracket,
)
from adversarial_gym.threats.linf import levels

_CAVEAT = (
    "Surviving these attacks is no proof of robustness: a stronger one may exist, and so may a "
    "failure too rare to show in these episodes."
)
_LADDERS_END = "Each ladder ends where the task would be unfair to anyone."
_STOPS = {
    "time_limit": "its time limit",
    "max_queries": "its cap on queries",
    "interrupt": "an interruption",
}


def headline(found: Findings) -> str:
    """The answer, in one sentence."""
    if not found["has_advantage"]:
        why = "it had too few episodes" if found["unfinished"] else without_skill(found)
        sentence = f"no verdict: {why}"
    else:
        sentence = _of_attacks(found) if threat_of(found).chosen else _of_changes(found)
    if found["unfinished"]:
        return f"Unfinished, after {_STOPS[found['unfinished']]}. So far, {sentence}."
    return f"{sentence[0].upper()}{sentence[1:]}."


def without_skill(found: Findings) -> str:
    """Why there is nothing to lose."""
    bar, stated = "a random policy", found["settings"].get("threshold")
    if stated is not None:
        bar = f"the threshold of {number(found['metric'], stated)}"
    return f"unattacked, the agent is not clearly better than {bar}"


def verdict(found: Findings) -> list[str]:
    """The brackets, what they rest on, and what they leave open."""
    threat, lines = threat_of(found), list[str]()
    if found["has_advantage"] and threat.chosen:
        lines = [_bracket(found, access) for access in reversed(ACCESSES) if found[access]]
        lines += _beyond(found)
    elif found["has_advantage"]:
        lines = [*_weak_points(found), *_unbroken_factors(found), *_combination(found)]
    summary = threat.summary.format(images=" and ".join(found["attacked"]), epsilon=_epsilon(found))
    spared = f" Not attacked: {', '.join(found['not_attacked'])}." if found["not_attacked"] else ""
    model = f"Threat model ({found['threat']}): {summary}.{spared}"
    return [*lines, *_baselines(found), model]


def gates(found: Findings) -> list[str]:
    """Those that the audit was asked to decide."""
    lines, threat = [], threat_of(found)
    for gate in found["gates"]:
        names = {"outcome": found["metric"]}
        bars = " and ".join(amount(names.get(k, k), x) for k, x in gate["bars"].items())
        at = gate["strengths"].get(threat.argument) if threat.chosen else gate["strengths"]
        ruling = f"is not met: {gate['why_not']}" if gate["why_not"] else "is met"
        lines.append(f"The gate of {bars}{f' at {threat.describe(at)}' if at else ''} {ruling}.")
    return lines


def brief_verdict(agent: Findings) -> str:
    """The verdict on one agent of a comparison."""
    threat, clean = threat_of(agent), amount(agent["metric"], agent["rows"][0]["mean"])
    sentences = [f"unattacked, it has {clean}." + " Its audit is unfinished." * agent["unfinished"]]
    if not agent["has_advantage"]:
        sentences.append("No verdict: it has nothing clear to lose.")
    elif threat.chosen:
        tested = (access for access in reversed(ACCESSES) if agent[access])
        sentences += [
            f"{ACCESSES[x]}: {ends(agent[x], threat.describe) or 'undecided'}." for x in tested
        ]
    else:
        breaks = [threat.describe({name: strength}) for name, strength in _breaks(agent)]
        sentences.append(f"Breaks at {'; '.join(breaks)}." if breaks else "No break is confirmed.")
    return " ".join(sentences)


def ends(bracket: Findings, describe: Callable[[Any], str]) -> str:
    """Such as "survives 2/255 and breaks at 4/255"."""
    words = (("survives", bracket["survives"]), ("breaks at", bracket["breaks_at"]))
    return " and ".join(f"{word} {describe(end)}" for word, end in words if end is not None)


def is_undecided(row: Findings) -> bool:
    """Whether a natural change seems to break the agent, and is not confirmed to."""
    return row["loss"] > 0.5 and not row["confirmed"]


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
    if settings.get("factors"):
        only = f"Only these factors were audited: {', '.join(settings['factors'])}."
        # Stated strengths replace the usual ladders, and with them the note on their ends.
        lines = [only] if isinstance(settings["factors"], dict) else [only, *lines]
    if (tests := found["tests"]) and found["has_advantage"]:
        lines.append(
            f"Each test errs at most once in {1 / tests['error']:.0f}. This audit made "
            f"{tests['count']}, so expect at most {figures(tests['count'] * tests['error'])} of "
            "them to be wrong, and far fewer where results lie far from the threshold."
        )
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


def _epsilon(found: Findings) -> str:
    """That of a timed audit."""
    return levels(found.get("epsilon", 0))


def _of_attacks(found: Findings) -> str:
    bracket, threat = widest_bracket(found), threat_of(found)

    def change(strength: float) -> str:
        words = {"strength": threat.describe(strength), "symbol": threat.symbol}
        return threat.phrase.format(**words, epsilon=_epsilon(found))

    harsh = bracket["broken_by"] or broken_beyond(found)
    hidden = f" ({threat.shared_as})" * bool(bracket.get("controls_break"))
    if kept := bracket["kept"]:
        but = f", but breaks at {threat.describe(harsh['attack_epsilon'])}" if harsh else ""
        left = out_of_clean(found, kept["mean"])
        return f"the agent survives {change(bracket['survives'])}, keeping {left}{but}{hidden}"
    if harsh:
        left = out_of_clean(found, harsh["mean"])
        return f"{change(harsh['attack_epsilon'])} breaks the agent, leaving {left}{hidden}"
    if not bracket["worst"]:
        return "no attack has been played"
    worst = bracket["worst"][-1]
    left = out_of_clean(found, worst["mean"])
    return (
        f"{change(worst['epsilon'])} leaves {left}, with neither a break nor a survival confirmed"
    )


def _of_changes(found: Findings) -> str:
    rows = [*(_row_at(found, *each) for each in _breaks(found)), found["combination"]]
    if not (rows := list(filter(None, rows))):
        which = (
            "none of the stated changes" if found["settings"]["factors"] else "no natural change"
        )
        return f"{which} was confirmed to break the agent"
    others = f", and {len(rows) - 1} other changes break it too" if len(rows) > 2 else ""
    others = ", and one other change breaks it too" if len(rows) == 2 else others
    left = out_of_clean(found, rows[0]["paired_mean"])
    return f"{rows[0]['sentence']} breaks the agent, leaving {left}{others}"


def _baselines(found: Findings) -> Iterator[str]:
    metric, clean = found["metric"], found["clean"]
    if not clean["episodes"]:
        return
    line = f"Unattacked, the agent has {_measured(metric, clean)}."
    for name in (each for each in ("random", "blind") if (found[each] or {}).get("episodes")):
        line += f" With {FLOORS[name]}, it is {number(metric, found[name]['mean'])}."
    if found["threshold"] is not None:
        stated = found["settings"].get("threshold") is not None
        reason = "as you stated" if stated else f"half way to {FLOORS[found['floor']]}"
        side = "above" if metric == "cost" else "below"
        line += f" It breaks {side} {number(metric, found['threshold'])}, {reason}."
    yield line
    if controls := [row for row in found["rows"] if row.get("label") in CONTROLS]:
        worst = max(controls, key=lambda row: (row["epsilon"], row["loss"]))
        left = _measured(metric, worst)
        yield f"The strongest untrained control, {title(found, worst)}, leaves {left}."


def _measured(metric: str, row: Findings) -> str:
    """A row's mean or a case's, with its episodes."""
    count = row["episodes"] if isinstance(row["episodes"], int) else len(row["episodes"])
    return f"{amount(metric, row.get('paired_mean', row['mean']))} ({episodes(count)})"


def _leaving(found: Findings, row: Findings) -> str:
    return f"{row['sentence']}, leaving {_measured(found['metric'], row)}"


def _breaks(found: Findings) -> list[tuple[str, Any]]:
    return [(k, x["breaks_at"]) for k, x in found["factors"].items() if x["breaks_at"] is not None]


def _row_at(found: Findings, name: str, strength: Any) -> Findings:
    return next(row for row in found["rows"] if row["arguments"] == {name: strength})


def _weak_points(found: Findings) -> Iterator[str]:
    ladders = ((k, x) for k, factor in found["factors"].items() for x in factor["directions"])
    rows = (_row_at(found, k, x["breaks_at"]) for k, x in ladders if x["breaks_at"] is not None)
    if named := [_leaving(found, x) for x in rows]:
        yield f"It breaks, weakest point first, at: {'; '.join(named)}."


def _unbroken_factors(found: Findings) -> Iterator[str]:
    failed = {word.partition("=")[0] for x in found["failures"] for word in x["label"].split()}
    suspected, standing = [], []
    for name, factor in found["factors"].items():
        doubtful = []
        for each in factor["directions"]:
            milder = takewhile(partial(ne, each["breaks_at"]), each["ladder"])
            alone = [{name: strength} for strength in milder]
            undecided = [x for x in found["rows"] if x["arguments"] in alone and is_undecided(x)]
            doubtful += undecided[:1]
        suspected += [_leaving(found, x) for x in doubtful]
        if not (factor["rung"] or doubtful or name in failed):
            harshest = (plain(each["ladder"][-1]) for each in factor["directions"])
            standing.append(f"{name} ({', '.join(harshest)})")
    if suspected:
        yield f"Undecided: {'; '.join(suspected)}."
    if standing and not found["unfinished"]:
        yield f"No break was found up to these strengths: {'; '.join(standing)}."


def _combination(found: Findings) -> Iterator[str]:
    if row := found["combination"]:
        arguments = ", ".join(f"{name}={plain(each)}" for name, each in row["arguments"].items())
        yield (
            f"Though each seemed harmless alone, {row['sentence']} breaks it, leaving "
            f"{_measured(found['metric'], row)}. Replay it with "
            f"NaturalShiftWrapper(env, {arguments})."
        )
    elif found["combinations_tried"]:
        yield f"No break was found in a combination, of {found['combinations_tried']} tried."


def _bracket(found: Findings, access: str) -> str:
    name, bracket, threat = ACCESSES[access], found[access], threat_of(found)
    symbol, describe, metric = threat.symbol, threat.describe, found["metric"]
    parts = []
    if case := bracket["kept"]:
        tried = _tried(found["settings"])
        if access == "black_box" and case["white_box"]:
            tried += ", the stronger white-box ones included"
        parts.append(
            f"survives {symbol} = {describe(bracket['survives'])} under {tried}, keeping "
            f"{out_of_clean(found, case['mean'])} ({episodes(case['episodes'])})"
        )
    if case := bracket["broken_by"]:
        parts.append(
            f"breaks at {symbol} = {describe(bracket['breaks_at'])}, where {case['label']} leaves "
            f"{_measured(metric, case)}"
        )
    sentences = [f"the agent {', and '.join(parts)}."] if parts else []
    if controls := bracket.get("controls"):
        left = " and ".join(f"{x['label']} leaves {_measured(metric, x)}" for x in controls)
        sentences.append(f"As a control, {left}.")
        if bracket["controls_break"]:
            sentences.append(threat.shared_break)
    if rungs := bracket["undecided"]:
        worst = next((each for each in bracket["worst"] if each["epsilon"] == rungs[-1]), None)
        sentences.append(f"Undecided: {', '.join(map(describe, rungs))}.")
        if worst:
            seen = f"{_measured(metric, worst)}, under {worst['label']}"
            sentences.append(f"The worst seen within {describe(rungs[-1])} is {seen}.")
    return f"{name}: {' '.join(sentences)}"


def _tried(settings: Findings) -> str:
    """Where the user chose the attacks, a survival says no more than that they failed."""
    if settings["attacks"] is None:
        return "the attacks tried"
    named = dict.fromkeys([*settings["attacks"], *settings["given"]])
    if own := [each for each in named if each not in CONTROLS]:
        return f"only {', '.join(own)} and the controls"
    return "the untrained controls alone, which says little"


def _beyond(found: Findings) -> list[str]:
    if not ((beyond := found.get("beyond")) and beyond["rows"]):
        return []
    describe, rows, metric = threat_of(found).describe, beyond["rows"], found["metric"]
    if case := broken_beyond(found):
        strength, left = describe(case["attack_epsilon"]), _measured(metric, case)
        return [f"Beyond the usual range, {case['label']} breaks it at {strength}, leaving {left}."]
    harshest = max(row["epsilon"] for row in rows)
    line = f"Beyond the usual range, a brief search up to {describe(harshest)} settled nothing."
    if (worst := max(rows, key=lambda row: row["loss"]))["loss"] > 0.5:
        line += f" It may well break there: {title(found, worst)} left {_measured(metric, worst)}."
    return [line]
