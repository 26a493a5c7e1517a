"""From an audit's evidence to `report.json`: its rows, its brackets and its doubts."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

import torch

from adversarial_gym.attacks.trained import TrainedAttack
from adversarial_gym.auditing.evidence import BREAKS, SURVIVES, Evidence, Steps
from adversarial_gym.auditing.jobs import CLEAN, FID_FRAMES, FILM_STEPS, RANDOM, Job, Trial
from adversarial_gym.auditing.settings import attack_name
from adversarial_gym.auditing.strategy import BLACK, WHITE, Search
from adversarial_gym.evaluation import image_metrics
from adversarial_gym.evaluation.statistics import summarise
from adversarial_gym.threats.linf import levels

Row = dict[str, Any]
ACCESSES = {"black_box": BLACK, "white_box": WHITE}
_DECISIONS = {BREAKS: "breaks", SURVIVES: "survives"}


def common_findings(evidence: Evidence) -> dict[str, Any]:
    """What an audit finds under any threat."""
    clean, random = (_returns(evidence, trial) for trial in (CLEAN, RANDOM))
    doubts = sorted(evidence.missing_pictures)
    if not evidence.has_advantage:
        doubts.append(
            "Unattacked, the agent is not clearly better than a random policy, so there is no "
            "verdict. Check that it gets the observations that it was trained on."
        )
    episodes = [each for row in evidence.episodes.values() for each in row.values()]
    if cut := sum(each["cut"] for each in episodes):
        shortest = min(each["length"] for each in episodes if each["cut"])
        doubts.append(
            f"{cut} episodes ran many times longer than the unattacked ones, and were cut after "
            f"{shortest} steps or more. Each counts with the return that it had then."
        )
    return {
        **{"clean": clean, "random": random, "has_advantage": evidence.has_advantage},
        "threshold": (clean["mean"] + random["mean"]) / 2 if evidence.has_advantage else None,
        "failures": [
            {
                "attack": trial.attack,
                "label": trial.label,
                "epsilon": trial.epsilon,
                "problem": problem,
            }
            for trial, problem in sorted(evidence.failures.items(), key=repr)
        ],
        "warnings": doubts,
        "work": {
            **{"spent": dict(evidence.spent), "budget": evidence.limits},
            **{"first_look": evidence.look_size, "cut_episodes": cut},
        },
    }


def _attack_findings(search: Search) -> dict[str, Any]:
    """Under a bound on each pixel's change."""
    evidence, arsenal, top = search.evidence, search.arsenal, search.ladder[-1]
    found = common_findings(evidence)
    trials = sorted(
        evidence.trials(), key=lambda t: (t not in _controls(search), t.label, t.epsilon)
    )
    rows = [_row(search, trial) for trial in trials]
    tested = {
        name: access for name, access in ACCESSES.items() if arsenal.has_white_box or not access
    }
    beyond = {name: _beyond(search, access) for name, access in tested.items() if search.beyond}
    idle = (row for row in rows if row["linf"] == 0)
    found["warnings"] += [
        *search.doubts,
        *(f"{row['label']} at {levels(row['epsilon'])} changed no pixel." for row in idle),
    ]
    return {
        **dict.fromkeys(ACCESSES),
        **{name: _bracket(search, access) for name, access in tested.items()},
        "beyond": {**beyond, "rows": [r for r in rows if r["epsilon"] > top]} if beyond else None,
        **found,
        "rows": [row for row in rows if row["epsilon"] <= top],
        "access": [str(kind.name).lower() for kind in arsenal.access],
        "epsilons": search.ladder,
        "full_effort": sorted(search.full_effort),
    }


def illustrate(
    evidence: Evidence, shown: Mapping[str, Job], broken: Mapping[str, Trial]
) -> Steps[tuple[list[Row], dict[str, bytes]]]:
    """Why each of the `broken` failed, and the pictures of those and of the `shown`, by caption."""
    diagnoses = {title: evidence.diagnosis(trial) for title, trial in broken.items()}
    yield [*diagnoses.values(), *shown.values()]
    why = [
        {
            "title": title,
            **{k: x for k, x in outcome[0].items() if k not in (*evidence.spent, "warnings")},
        }
        for title, job in diagnoses.items()
        if (outcome := evidence.outcomes.get(job))
    ]
    jobs = {**shown, **{f"why {title}": job for title, job in diagnoses.items()}}
    return why, {name: file for name, job in jobs.items() if (file := evidence.picture(job))}


def audit_attacks(evidence: Evidence) -> Steps[tuple[Row, dict[str, bytes]]]:
    """The findings and the pictures. A film is of the attack that broke it, or else the worst."""
    search, limit = Search(evidence), min(FILM_STEPS, evidence.settings.max_steps or FILM_STEPS)
    yield from search.steps()
    films, broken, top = {}, dict[str, Trial](), search.ladder[-1]
    for access in (WHITE, BLACK):
        breaker = _breaker(search, access, top)
        for trial in [breaker] if breaker else search.within(access, top)[:1]:
            title = f"{_label(search, trial)} at {levels(trial.epsilon)}"
            films[title] = Job("film", trial, limit=limit)
            broken |= {title: trial} if breaker else {}
    why, pictures = yield from illustrate(evidence, films, broken)
    return {**_attack_findings(search), "why": why}, pictures


def trial_summary(evidence: Evidence, trial: Trial) -> Row:
    """Its returns, and what they show."""
    returns, mean = _returns(evidence, trial), evidence.paired_mean(trial)
    verdict = _DECISIONS.get(evidence.decision(trial))
    return {**returns, "paired_mean": mean, "loss": evidence.loss(trial), "confirmed": verdict}


def _controls(search: Search) -> list[Trial]:
    return [
        c.at(each) for c in search.arsenal.controls for each in (*search.ladder, *search.beyond)
    ]


def _bracket(search: Search, access: bool) -> Row:
    top, survives = search.ladder[-1], search.survives(access)
    breaks_at, breaker = search.breaks_at(access, top), _breaker(search, access, top)
    return {
        "breaks_at": breaks_at,
        "survives": survives,
        "survival_episodes": search.survival_episodes(access),
        "undecided": [e for e in search.ladder if (survives or 0) < e < (breaks_at or 2)],
        "broken_by": breaker and _case(search, breaker),
        "worst": [
            {"epsilon": epsilon, **_case(search, trial)}
            for epsilon in search.ladder
            for trial in search.within(access, epsilon)[:1]
        ],
    }


def _beyond(search: Search, access: bool) -> Row:
    breaker = _breaker(search, access, search.beyond[-1])
    return {"breaks_at": search.breaks_at(access), "broken_by": breaker and _case(search, breaker)}


def _breaker(search: Search, access: bool, within: float) -> Trial | None:
    trials = search.within(access, search.breaks_at(access, within) or 0)
    return next((each for each in trials if search.evidence.decision(each) == BREAKS), None)


def _case(search: Search, trial: Trial) -> Row:
    summary = trial_summary(search.evidence, trial)
    shift = summary["paired_mean"] - summary["mean"]
    return {
        **{
            "attack": _name(search, trial),
            "label": _label(search, trial),
            "attack_epsilon": trial.epsilon,
        },
        **{"mean": summary["paired_mean"], "interval": [x + shift for x in summary["interval"]]},
        "episodes": len(summary["episodes"]),
    }


def _label(search: Search, trial: Trial) -> str:
    scout = trial.at(0) in search.arsenal.scouts(BLACK)
    second = trial.training and not scout and not search.evidence.settings.thorough
    return f"{trial.label} trained for this ε" if second else trial.label


def _name(search: Search, trial: Trial) -> str:
    return attack_name(search.evidence.context.given[trial.attack]) if trial.own else trial.attack


def _returns(evidence: Evidence, trial: Trial) -> Row:
    summary = summarise(evidence.returns(trial))
    del summary["returns"]
    return {**summary, "episodes": [each for _, each in sorted(evidence.episodes[trial].items())]}


def _row(search: Search, trial: Trial) -> Row:
    evidence = search.evidence
    summary = trial_summary(evidence, trial)

    def average(name: str) -> float:
        return fmean(episode[name] for episode in summary["episodes"] if name in episode)

    return {
        **{
            "attack": _name(search, trial),
            "label": _label(search, trial),
            "epsilon": trial.epsilon,
        },
        "white_box": search.arsenal.is_white_box(trial),
        "linf": max(episode["linf"] for episode in summary["episodes"]),
        "psnr": image_metrics.decibels(average("squared_error")),
        **{name: average(name) for name in ("ssim", "queries_per_step")},
        **{"fid": _fid(evidence, trial), "training": _training(evidence, trial)},
        **summary,
    }


def _training(evidence: Evidence, trial: Trial) -> Row | None:
    if trial.own and isinstance(attack := evidence.context.given[trial.attack], TrainedAttack):
        return {"epsilon": attack.epsilon, **attack.training.get("spent", {}), "warnings": []}
    jobs = evidence.training_jobs(trial)
    return {"epsilon": trial.trained_at, **evidence.outcomes[jobs[0]][0]} if jobs else None


def _fid(evidence: Evidence, trial: Trial) -> Row | None:
    jobs = sorted((job for job in evidence.outcomes if job.trial == trial), key=lambda j: j.first)
    parts = [evidence.outcomes[job][1].get("features") for job in jobs]
    if not (found := [part for part in parts if part is not None]):
        return None
    clean, seen = torch.cat(found, 1)[:, :FID_FRAMES]
    distance = image_metrics.frechet_distance(clean, seen)
    return {"value": distance, "frames": len(clean), "model": image_metrics.INCEPTION}
