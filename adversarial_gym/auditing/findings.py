"""From an audit's evidence to `report.json`: its rows, its brackets and its doubts."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

import torch

from adversarial_gym.attacks.trained import TrainedAttack
from adversarial_gym.auditing.bracket import Bracket
from adversarial_gym.auditing.evidence import BREAKS, SURVIVES, Evidence
from adversarial_gym.auditing.jobs import FID_FRAMES, FILM_STEPS
from adversarial_gym.auditing.plan import CONTROL_TRIALS
from adversarial_gym.auditing.settings import attack_name
from adversarial_gym.auditing.strategy import BLACK_BOX, WHITE_BOX, Verdict, search_attacks
from adversarial_gym.auditing.trials import CLEAN, RANDOM, Job, Steps, Trial
from adversarial_gym.evaluation import image_metrics
from adversarial_gym.evaluation.statistics import summarise

Findings = dict[str, Any]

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
    trials = (CLEAN, RANDOM, *evidence.trials())
    episodes = [each for trial in trials for each in evidence.episodes(trial).values()]
    if cut := sum(each["cut"] for each in episodes):
        shortest = min(each["length"] for each in episodes if each["cut"])
        doubts.append(
            f"{cut} episodes ran many times longer than the unattacked ones, and were cut after "
            f"{shortest} steps or more. Each counts with the return that it had then."
        )
    failures = [
        {"attack": trial.attack, "label": trial.label, "problem": problem}
        | {"epsilon": 0.0 if trial.is_natural else trial.strength}
        for trial, problem in sorted(evidence.failures.items(), key=repr)
    ]
    work = {"spent": dict(evidence.spent), "budget": evidence.limits}
    return {
        "clean": clean,
        "random": random,
        "has_advantage": evidence.has_advantage,
        "threshold": (clean["mean"] + random["mean"]) / 2 if evidence.has_advantage else None,
        "paired": evidence.context.starts.paired,
        "failures": failures,
        "warnings": [*doubts, *evidence.context.starts.doubts],
        "work": work | {"first_look": evidence.look_size, "cut_episodes": cut},
    }


def illustrate(
    evidence: Evidence, shown: Mapping[str, Job], broken: Mapping[str, Trial]
) -> Steps[tuple[list[Findings], dict[str, bytes]]]:
    """Why each of the `broken` failed, and the pictures of those and of the `shown`, by caption."""
    diagnoses = {title: evidence.diagnosis(trial) for title, trial in broken.items()}
    yield [*diagnoses.values(), *shown.values()]
    why = [
        {"title": title} | {k: x for k, x in outcome[0].items() if k not in evidence.spent}
        for title, job in diagnoses.items()
        if (outcome := evidence.outcomes.get(job))
    ]
    jobs = {**shown, **{f"why {title}": job for title, job in diagnoses.items()}}
    drawn = {
        name: evidence.outcomes[job][1] for name, job in jobs.items() if job in evidence.outcomes
    }
    return why, {name: each["picture"].numpy().tobytes() for name, each in drawn.items() if each}


def audit_attacks(evidence: Evidence) -> Steps[tuple[Findings, dict[str, bytes]]]:
    """The findings and the pictures. A film is of the attack that broke it, or else the worst."""
    verdict = yield from search_attacks(evidence)
    films, broken = {}, dict[str, Trial]()
    limit = min(FILM_STEPS, evidence.settings.max_steps or FILM_STEPS)
    for bracket in reversed(verdict.brackets.values()):
        breaker = _breaker(bracket)
        for trial in [breaker] if breaker else bracket.within(len(bracket.strengths) - 1)[:1]:
            title = (
                f"{_label(evidence, trial)} at {evidence.context.threat.describe(trial.strength)}"
            )
            films[title] = Job("film", trial, limit=limit)
            broken |= {title: trial} if breaker else {}
    why, pictures = yield from illustrate(evidence, films, broken)
    return {**_attack_findings(evidence, verdict), "why": why}, pictures


def trial_summary(evidence: Evidence, trial: Trial) -> Findings:
    """Its returns, and what they show."""
    returns, mean = _returns(evidence, trial), evidence.paired_mean(trial)
    verdict = _DECISIONS.get(evidence.decision(trial))
    return {**returns, "paired_mean": mean, "loss": evidence.loss(trial), "confirmed": verdict}


def _attack_findings(evidence: Evidence, verdict: Verdict) -> Findings:
    *_, widest = verdict.brackets.values()
    found, ladder, describe = (
        common_findings(evidence),
        widest.strengths,
        evidence.context.threat.describe,
    )
    trials = sorted(
        evidence.trials(), key=lambda x: (x.at(0) not in CONTROL_TRIALS, x.label, x.strength)
    )
    rows = [_row(evidence, trial) for trial in trials]
    idle = (row for row in rows if row["linf"] == 0)
    found["warnings"] += verdict.doubts
    found["warnings"] += [
        f"{x['label']} at {describe(x['epsilon'])} changed no pixel." for x in idle
    ]
    further = {name: _break(each) for name, each in verdict.further.items()}
    return {
        BLACK_BOX: None,
        WHITE_BOX: None,
        **{name: _bracket(each, widest) for name, each in verdict.brackets.items()},
        "beyond": (further and further | {"rows": [x for x in rows if x["epsilon"] not in ladder]})
        or None,
        **found,
        "rows": [row for row in rows if row["epsilon"] in ladder],
        "access": [str(kind.name).lower() for kind in evidence.context.access],
        "epsilons": ladder,
        "full_effort": sorted(widest.full_effort),
    }


def _bracket(bracket: Bracket, widest: Bracket) -> Findings:
    """What withstands gradients withstands less."""
    evidence, ladder, found = bracket.evidence, bracket.strengths, _break(bracket)
    failed = (trial.strength for trial in evidence.failures if trial.strength)
    ceiling = min([found["breaks_at"] or float("inf"), *failed])
    survived = (ladder[each.survived] for each in (bracket, widest) if each.survived is not None)
    survives = max((each for each in survived if each < ceiling), default=None)
    confirmed = (
        x for x in evidence.trials() if x.strength == survives and evidence.decision(x) == SURVIVES
    )
    return found | {
        "survives": survives,
        "survival_episodes": max(map(len, map(evidence.episodes, confirmed)), default=None),
        "undecided": [
            x for x in ladder if (survives or 0) < x < (found["breaks_at"] or float("inf"))
        ],
        "worst": [
            {"epsilon": strength, **_case(evidence, trial)}
            for rung, strength in enumerate(ladder)
            for trial in bracket.within(rung)[:1]
        ],
    }


def _break(bracket: Bracket) -> Findings:
    breaker = _breaker(bracket)
    return {
        "breaks_at": breaker and breaker.strength,
        "broken_by": breaker and _case(bracket.evidence, breaker),
    }


def _breaker(bracket: Bracket) -> Trial | None:
    return None if bracket.broken is None else bracket.breaker(bracket.broken)


def _case(evidence: Evidence, trial: Trial) -> Findings:
    summary = trial_summary(evidence, trial)
    shift, interval = summary["paired_mean"] - summary["mean"], summary["interval"]
    return {
        "attack": _name(evidence, trial),
        "label": _label(evidence, trial),
        "attack_epsilon": trial.strength,
        "mean": summary["paired_mean"],
        "interval": [end + shift for end in interval or [summary["mean"]] * 2],
        "episodes": len(summary["episodes"]),
    }


def _label(evidence: Evidence, trial: Trial) -> str:
    first = evidence.settings.thorough or any(job.trial == trial.training for job in evidence.ahead)
    return f"{trial.label} trained for this ε" if trial.training and not first else trial.label


def _name(evidence: Evidence, trial: Trial) -> str:
    return attack_name(evidence.context.given[trial.attack]) if trial.own else trial.attack


def _returns(evidence: Evidence, trial: Trial) -> Findings:
    summary = summarise(evidence.returns(trial))
    del summary["returns"]
    return {**summary, "episodes": list(evidence.episodes(trial).values())}


def _row(evidence: Evidence, trial: Trial) -> Findings:
    summary = trial_summary(evidence, trial)

    def average(name: str) -> float:
        return fmean(episode[name] for episode in summary["episodes"] if name in episode)

    return {
        "attack": _name(evidence, trial),
        "label": _label(evidence, trial),
        "epsilon": trial.strength,
        "white_box": evidence.context.is_white_box(trial),
        "linf": max(episode["linf"] for episode in summary["episodes"]),
        "psnr": image_metrics.decibels(average("squared_error")),
        "ssim": average("ssim"),
        "queries_per_step": average("queries_per_step"),
        "fid": _fid(evidence, trial),
        "training": _training(evidence, trial),
        **summary,
    }


def _training(evidence: Evidence, trial: Trial) -> Findings | None:
    if trial.own and isinstance(attack := evidence.context.given[trial.attack], TrainedAttack):
        return {"epsilon": attack.epsilon, **attack.training.get("spent", {}), "warnings": []}
    for job in evidence.training_jobs(trial):
        result = evidence.outcomes[job][0]
        return {"epsilon": trial.trained_at} | {k: x for k, x in result.items() if k != "attack"}
    return None


def _fid(evidence: Evidence, trial: Trial) -> Findings | None:
    jobs = sorted((job for job in evidence.outcomes if job.trial == trial), key=lambda j: j.episode)
    parts = [evidence.outcomes[job][1].get("features") for job in jobs]
    if not (found := [part for part in parts if part is not None]):
        return None
    clean, seen = torch.cat(found, 1)[:, :FID_FRAMES]
    distance = image_metrics.frechet_distance(clean, seen)
    return {"value": distance, "frames": len(clean), "model": image_metrics.INCEPTION}
