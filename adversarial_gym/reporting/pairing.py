"""Several reports side by side: what each agent met, and how it differs from the first."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from adversarial_gym.evaluation.numbers import figures
from adversarial_gym.evaluation.statistics import ABOVE, BELOW, Margins, mean_interval, t_interval
from adversarial_gym.playing.outcomes import Metric
from adversarial_gym.reporting.scales import ACCESSES, Findings, threat_of, widest_bracket
from adversarial_gym.reporting.tables import verdict_at
from adversarial_gym.runtime.stored_files import FORMAT_VERSION
from adversarial_gym.threats.linf import levels

Row = dict[str, Any]
_BRACKET = ("breaks_at", "survives")
# These change what a return means. The others change only how hard an audit looked.
_MEANING = (
    "env",
    "observation_space",
    "action_space",
    "threat",
    "metric",
    "metric_code",
    "attacked",
    "max_steps",
    "pixel_range",
    "epsilon",
)
_EFFORT = ("preset", "attacks", "factors", "env_steps", "budget", "seed")
_ENV_DETAILS = {
    "arguments": "the env's arguments",
    "time_limit": "the env's time limit",
    "wrappers": "the env's wrappers",
    "observation_wrappers": "observation wrappers",  # such as a defence, which is worth comparing
}
_CLEAR_SHIFT = 2  # times the half width of its interval


def pair_findings(reports: Mapping[str, Findings]) -> Row:
    """What `comparison.json` holds."""
    (baseline, first), *others = reports.items()
    mismatches = [{"agent": name} | x for name, found in others for x in _mismatches(first, found)]
    withheld = {each["agent"] for each in mismatches if each["withholds"]}
    compared = {name: found for name, found in others if name not in withheld}
    agents = {name: _agent(found) for name, found in reports.items()}
    usual = {row["condition"]: row for row in agents[baseline]["rows"]}
    ranges = {name: _gains_between(first, found) for name, found in compared.items()}
    metric = Metric(first["metric"])
    return {
        "baseline": baseline,
        "agents": agents,
        "differences": [
            _difference(name, row, usual[row["condition"]], ranges[name], metric)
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
    agent |= {"metric": found["metric"], "unfinished": bool(found["unfinished"])}
    for access in ACCESSES:
        agent[access] = found.get(access) and _pick(found[access], *_BRACKET)
    factors = found.get("factors", {}).items()
    agent["factors"] = {name: _pick(each, *_BRACKET, "unit", "neutral") for name, each in factors}
    return agent | {"random": found["random"]["mean"], "rows": list(_conditions(found))}


def _pick(found: Findings, *keys: str) -> Row:
    return {key: found[key] for key in keys}


def _conditions(found: Findings) -> Iterator[Row]:
    """Clean, and then each natural change, or each access's worst attack within each strength."""
    yield _condition(found, "Clean", found["clean"])
    for row in found["rows"] if "factors" in found else ():
        about = {"arguments": row["arguments"], "verdict": row["confirmed"]}
        yield _condition(found, row["sentence"], row) | about
    for access in filter(found.get, ACCESSES):
        bracket = found[access]
        rows = [row for row in found["rows"] if access == "white_box" or not row["white_box"]]
        for case in bracket["worst"]:
            epsilon = case["epsilon"]
            title = f"{ACCESSES[access]}, {threat_of(found).describe(epsilon)}"
            # Of attacks that tie, the one that was played most is what the verdict rests on.
            tied = (x for x in rows if x["epsilon"] <= epsilon and x["paired_mean"] == case["mean"])
            row = max(tied, key=lambda each: (each["epsilon"], len(each["episodes"])))
            about = {"access": access, "epsilon": epsilon, "attack": row["label"]}
            about["full_effort"] = verdict_at(bracket, epsilon) == "survives" or (
                bracket is widest_bracket(found) and epsilon in found["full_effort"]
            )
            yield _condition(found, title, row) | about | {"verdict": verdict_at(bracket, epsilon)}


def _condition(found: Findings, title: str, row: Findings) -> Row:
    metric, episodes = Metric(found["metric"]), row["episodes"]
    returns = [[each["seed"], each["return"]] for each in episodes]
    values = [[each["seed"], metric.value(each)] for each in episodes]
    estimate = _pick(row, "mean", "interval")
    return {"condition": title, "returns": returns, "values": values} | estimate


def _gains_between(before: Findings, after: Findings) -> tuple[float, float]:
    """The least and the most by which one episode could differ, going by all that was played."""
    metric = Metric(before["metric"])

    def values(found: Findings) -> list[float]:
        floor = found.get(found["floor"])  # that of zero has no episodes
        rows = filter(None, (found["clean"], *found["rows"], floor))
        played = [metric.value(each) for row in rows for each in row["episodes"]]
        if metric.is_rate:
            return [*played, 0, 1]
        return played if floor else [*played, 0]

    old, new = values(before), values(after)
    return min(new) - max(old), max(new) - min(old)


def _difference(
    agent: str, row: Row, usual: Row, plausible: Sequence[float], metric: Metric
) -> Row:
    """Where a seed fixes no start, it only matches independent episodes, which is still sound."""
    before = dict(usual["values"])
    gains = [value - before[seed] for seed, value in row["values"] if seed in before]
    decision = Margins(gains, plausible).decide()
    # An agent that only met weaker attacks would seem the better one.
    better = row if decision * metric.sign > 0 else usual
    is_fair = row.get("attack") == usual.get("attack") or better["full_effort"]
    if (interval := mean_interval(gains, plausible)) and metric.is_rate:
        interval = max(interval[0], -1), min(interval[1], 1)
    return {
        "agent": agent,
        "condition": row["condition"],
        "mean": fmean(gains) if gains else None,
        "interval": interval,
        "pairs": len(gains),
        "confirmed": {ABOVE: "higher", BELOW: "lower"}.get(decision) if is_fair else None,
    }


def _mismatches(first: Findings, other: Findings) -> Iterator[Row]:
    usual, own = _setup(first), _setup(other)
    names = [name for name in usual if name in own and usual[name] != own[name]]
    meaningful = [name for name in names if name in _MEANING or name.startswith("the env's")]
    for name in names:
        withholds = name in meaningful
        yield {"setting": name, "baseline": usual[name], "value": own[name], "withholds": withholds}
    if not meaningful:
        yield from _other_rewards(first, other)


def _other_rewards(first: Findings, other: Findings) -> Iterator[Row]:
    """A random policy sees no pixels, so only another env could change its returns."""
    before, after = (
        {x["seed"]: x["return"] for x in f["random"]["episodes"]} for f in (first, other)
    )
    seeds = [seed for seed in before if seed in after]
    if (interval := t_interval([after[seed] - before[seed] for seed in seeds])) and len(seeds) > 5:
        means = [fmean(returns[seed] for seed in seeds) for returns in (before, after)]
        noise = max((interval[1] - interval[0]) / 2, 1e-6 * abs(means[0]))
        if abs(means[1] - means[0]) > _CLEAR_SHIFT * noise:
            shown = dict(zip(("baseline", "value"), map(figures, means), strict=True))
            yield {"setting": "the env's return for a random policy", **shown, "withholds": True}


def _setup(found: Findings) -> Row:
    settings, details = found["settings"], found["env_details"]
    known = {"metric_code": None, "epsilon": None} | settings | dict(found) | details
    setup = _pick(known, *_MEANING) | _pick(settings, *_EFFORT)
    named = [*(settings["attacks"] or ()), *settings["given"]]
    chosen = "the controls" if settings["attacks"] == [] else "the audit's choice"
    setup["attacks"] = ", ".join(sorted(named)) or chosen
    setup["format"] = found.get("migrated_from", FORMAT_VERSION)
    setup |= {name: details[key] for key, name in _ENV_DETAILS.items() if key in details}
    setup |= {name: settings.get(name) for name in ("threshold", "place", "pictures")}
    setup["epsilon"] = setup["epsilon"] and levels(setup["epsilon"])
    if "epsilons" in found:
        threat = threat_of(found)
        setup[f"{threat.argument}s"] = list(map(threat.describe, found["epsilons"]))
        setup["access"] = "white-box" if found["white_box"] else "black-box only"
    return setup
