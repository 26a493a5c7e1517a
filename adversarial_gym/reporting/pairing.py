"""Several reports side by side: what each agent met, and how it differs from the first."""

import math
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

from adversarial_gym.evaluation.sequential import sign_of_mean
from adversarial_gym.evaluation.statistics import t_interval
from adversarial_gym.reporting.scales import ACCESSES, Findings, threat_of
from adversarial_gym.runtime.stored_files import FORMAT_VERSION

Row = dict[str, Any]
_BRACKET = ("breaks_at", "survives")
# These change what a return means. The others change only how hard an audit looked.
_MEANING = (
    "env",
    "observation_space",
    "action_space",
    "threat",
    "attacked",
    "max_steps",
    "pixel_range",
)
_EFFORT = ("preset", "attacks", "factors", "env_steps", "budget", "seed")


def pair_findings(reports: Mapping[str, Findings]) -> Row:
    """What `comparison.json` holds."""
    (baseline, first), *others = reports.items()
    mismatches = [{"agent": name} | x for name, found in others for x in _mismatches(first, found)]
    withheld = {each["agent"] for each in mismatches if each["withholds"]}
    compared = {name: found for name, found in others if name not in withheld}
    agents = {name: _agent(found) for name, found in reports.items()}
    usual = {row["condition"]: row for row in agents[baseline]["rows"]}
    return {
        "baseline": baseline,
        "agents": agents,
        "differences": [
            _difference(name, row, usual[row["condition"]])
            for name in compared
            for row in agents[name]["rows"]
            if row["condition"] in usual
        ],
        "unpaired": [
            k for k, found in compared.items() if not (first["paired"] and found["paired"])
        ],
        "incomparable": mismatches,
    }


def _agent(found: Findings) -> Row:
    agent = _pick(found, "victim", "env", "threat", "has_advantage", "warnings", "failures")
    for access in ACCESSES:
        agent[access] = found.get(access) and _pick(found[access], *_BRACKET)
    factors = found.get("factors", {}).items()
    agent["factors"] = {name: _pick(each, *_BRACKET, "unit", "neutral") for name, each in factors}
    return agent | {"random": found["random"]["mean"], "rows": list(_conditions(found))}


def _pick(found: Findings, *keys: str) -> Row:
    return {key: found[key] for key in keys}


def _conditions(found: Findings) -> Iterator[Row]:
    """Clean, and then each natural change, or each access's worst attack within each strength."""
    yield _condition("Clean", found["clean"])
    for row in found["rows"] if "factors" in found else ():
        about = {"arguments": row["arguments"], "verdict": row["confirmed"]}
        yield _condition(row["sentence"], row) | about
    for access in filter(found.get, ACCESSES):
        bracket = found[access]
        rows = [row for row in found["rows"] if access == "white_box" or not row["white_box"]]
        for case in bracket["worst"]:
            epsilon, verdict = case["epsilon"], "undecided"
            if epsilon >= (bracket["breaks_at"] or math.inf):
                verdict = "breaks"
            elif epsilon <= (bracket["survives"] or 0):
                verdict = "survives"
            title = f"{ACCESSES[access]}, {threat_of(found).describe(epsilon)}"
            # Of attacks that tie, the one that was played most is what the verdict rests on.
            tied = (x for x in rows if x["epsilon"] <= epsilon and x["paired_mean"] == case["mean"])
            row = max(tied, key=lambda each: (each["epsilon"], len(each["episodes"])))
            about = {"access": access, "epsilon": epsilon, "attack": row["label"]}
            yield _condition(title, row) | about | {"verdict": verdict}


def _condition(title: str, row: Findings) -> Row:
    returns = [[each["seed"], each["return"]] for each in row["episodes"]]
    return {"condition": title, "returns": returns} | _pick(row, "mean", "interval")


def _difference(agent: str, row: Row, usual: Row) -> Row:
    """Where a seed fixes no start, it only matches independent episodes, which is still sound."""
    before = dict(usual["returns"])
    gains = [total - before[seed] for seed, total in row["returns"] if seed in before]
    return {
        "agent": agent,
        "condition": row["condition"],
        "mean": fmean(gains) if gains else None,
        "interval": t_interval(gains),
        "pairs": len(gains),
        "confirmed": {1: "higher", -1: "lower"}.get(sign_of_mean(gains)),
    }


def _mismatches(first: Findings, other: Findings) -> Iterator[Row]:
    usual, own = _setup(first), _setup(other)
    for name in (name for name in usual if name in own and usual[name] != own[name]):
        withholds = name in _MEANING or name.startswith("the env's")
        yield {"setting": name, "baseline": usual[name], "value": own[name], "withholds": withholds}


def _setup(found: Findings) -> Row:
    settings, details = found["settings"], found["env_details"]
    setup = _pick(settings | dict(found) | details, *_MEANING) | _pick(settings, *_EFFORT)
    named = [*(settings["attacks"] or ()), *settings["given"]]
    chosen = "the controls" if settings["attacks"] == [] else "the audit's choice"
    setup["attacks"] = ", ".join(sorted(named)) or chosen
    setup["format"] = found.get("migrated_from", FORMAT_VERSION)
    if "arguments" in details:
        setup["the env's arguments"] = details["arguments"]
    if "epsilons" in found:
        setup["epsilons"] = list(map(threat_of(found).describe, found["epsilons"]))
        setup["access"] = "white-box" if found["white_box"] else "black-box only"
    return setup
