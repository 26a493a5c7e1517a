"""Several reports side by side: what each agent met, and how it differs from the first."""

from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

from adversarial_gym.evaluation.sequential import sign_of_mean
from adversarial_gym.evaluation.statistics import t_interval
from adversarial_gym.reporting.wording import ACCESSES
from adversarial_gym.threats.linf import levels

Findings = Mapping[str, Any]
Row = dict[str, Any]
CLEAN = "Clean"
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
    mismatches = [
        {"agent": name, **mismatch}
        for name, found in others
        for mismatch in _mismatches(first, found)
    ]
    unpaired = {each["agent"] for each in mismatches if each["withholds"]}
    agents = {name: _agent(found) for name, found in reports.items()}
    usual = {row["condition"]: row for row in agents[baseline]["rows"]}
    return {
        "baseline": baseline,
        "agents": agents,
        "differences": [
            {
                "agent": name,
                "condition": row["condition"],
                **_difference(row, usual[row["condition"]]),
            }
            for name, _ in others
            if name not in unpaired
            for row in agents[name]["rows"]
            if row["condition"] in usual
        ],
        "incomparable": mismatches,
    }


def _agent(found: Findings) -> Row:
    def ends(bracket: Findings | None) -> Row | None:
        return None if bracket is None else {name: bracket[name] for name in _BRACKET}

    return {
        **{name: found[name] for name in ("victim", "env", "threat", "has_advantage", "warnings")},
        **{access: ends(found.get(access)) for access in ACCESSES},
        "factors": {
            name: {key: each[key] for key in (*_BRACKET, "unit", "neutral")}
            for name, each in found.get("factors", {}).items()
        },
        **{"random": found["random"]["mean"], "failures": found["failures"]},
        "rows": list(_conditions(found)),
    }


def _conditions(found: Findings) -> Iterator[Row]:
    """Clean, and then each natural change, or the worst attack within each ε for each access."""
    yield _condition(CLEAN, found["clean"])
    for row in found["rows"] if "factors" in found else ():
        about = {"arguments": row["arguments"], "verdict": row["confirmed"]}
        yield _condition(row["sentence"], row) | about
    for access in (each for each in ACCESSES if found.get(each)):
        bracket = found[access]
        rows = [row for row in found["rows"] if access == "white_box" or not row["white_box"]]
        for case in bracket["worst"]:
            epsilon, verdict = case["epsilon"], "undecided"
            if epsilon >= (bracket["breaks_at"] or 1):
                verdict = "breaks"
            elif epsilon <= (bracket["survives"] or 0):
                verdict = "survives"
            title = f"{access.replace('_', '-').capitalize()}, {levels(epsilon)}"
            # Of attacks that tie, the one that was played most is what the verdict rests on.
            tied = (x for x in rows if x["epsilon"] <= epsilon and x["paired_mean"] == case["mean"])
            row = max(tied, key=lambda each: (each["epsilon"], len(each["episodes"])))
            about = {"access": access, "epsilon": epsilon, "attack": row["label"]}
            yield _condition(title, row) | about | {"verdict": verdict}


def _condition(title: str, row: Findings) -> Row:
    returns = [[each["seed"], each["return"]] for each in row["episodes"]]
    return {
        "condition": title,
        "mean": row["mean"],
        "interval": row["interval"],
        "returns": returns,
    }


def _difference(row: Row, usual: Row) -> Row:
    before = dict(usual["returns"])
    gains = [total - before[seed] for seed, total in row["returns"] if seed in before]
    return {
        **{"mean": fmean(gains) if gains else None, "interval": t_interval(gains)},
        **{"pairs": len(gains), "confirmed": {1: "higher", -1: "lower"}.get(sign_of_mean(gains))},
    }


def _mismatches(first: Findings, other: Findings) -> Iterator[Row]:
    usual, own = _setup(first), _setup(other)
    for name in (name for name in usual if name in own and usual[name] != own[name]):
        withholds = name in _MEANING or name.startswith("the env's")
        yield {"setting": name, "baseline": usual[name], "value": own[name], "withholds": withholds}


def _setup(found: Findings) -> Row:
    settings, details = found["settings"], found["env_details"]
    known = {**settings, **found, **details}
    setup = {name: known[name] for name in (*_MEANING, *_EFFORT)} | {"factors": settings["factors"]}
    named = [*(settings["attacks"] or ()), *settings["given"]]
    chosen = "the controls" if settings["attacks"] == [] else "the audit's choice"
    setup |= {
        "attacks": ", ".join(sorted(named)) or chosen,
        "format": found.get("migrated_from", 2),
    }
    if "arguments" in details:
        setup["the env's arguments"] = details["arguments"]
    if "epsilons" in found:
        setup["epsilons"] = list(map(levels, found["epsilons"]))
        setup["access"] = "white-box" if found["white_box"] else "black-box only"
    return setup
