"""From an audit's evidence to `report.json`: its rows, its brackets and its doubts."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

import torch

from adversarial_gym.attacks.trained import TrainedAttack
from adversarial_gym.auditing.aiming import HIDDEN_MEMORY, memory_is_hidden
from adversarial_gym.auditing.bracket import BLACK_BOX, WHITE_BOX, Bracket, Brackets
from adversarial_gym.auditing.evidence import Evidence
from adversarial_gym.auditing.jobs import FID_FRAMES
from adversarial_gym.auditing.plan import CONTROL_TRIALS
from adversarial_gym.auditing.records import BREAKS, SURVIVES
from adversarial_gym.auditing.settings import attack_name
from adversarial_gym.auditing.trials import BASELINES, BLIND, CLEAN, RANDOM, Trial
from adversarial_gym.auditing.tuning import TUNING
from adversarial_gym.evaluation import image_metrics
from adversarial_gym.evaluation.statistics import ERROR, LEAST_EPISODES, summarise
from adversarial_gym.playing.outcomes import COST, RETURN, SUCCESS
from adversarial_gym.threats.timed import Timed

Findings = dict[str, Any]

_DECISIONS = {BREAKS: "breaks", SURVIVES: "survives"}


def common_findings(evidence: Evidence) -> Findings:
    """What an audit finds under any threat."""
    doubts, trials = sorted(evidence.missing_pictures), evidence.trials()
    episodes = [x for trial in (*BASELINES, *trials) for x in evidence.episodes(trial).values()]
    if cut := sum(each["cut"] for each in episodes):
        shortest = min(each["length"] for each in episodes if each["cut"])
        doubts.append(
            f"{cut} episodes ran many times longer than the unattacked ones, and were cut after "
            f"{shortest} steps or more. Each counts as it stood then."
        )
    failures = [
        {"attack": trial.attack, "label": trial.label, "problem": problem}
        | {"epsilon": 0.0 if trial.is_natural else trial.strength}
        for trial, problem in sorted(evidence.failures.items(), key=repr)
    ]
    tests = 1 + sum(len(evidence.fresh(trial)) >= LEAST_EPISODES for trial in trials)
    work = {"spent": dict(evidence.spent), "budget": evidence.limits}
    is_capped = evidence.limits["victim_queries"] == evidence.context.max_queries < math.inf
    return {
        "metric": evidence.metric.name,
        "clean": _outcomes(evidence, CLEAN),
        "random": _outcomes(evidence, RANDOM),
        "blind": _outcomes(evidence, BLIND),
        "floor": evidence.floor,
        "has_advantage": evidence.has_skill,
        "threshold": evidence.metric.sign * evidence.threshold if evidence.has_skill else None,
        "tests": {"count": tests, "error": ERROR},
        "paired": evidence.context.starts.paired,
        "failures": failures,
        "warnings": [*doubts, *evidence.context.starts.doubts],
        "work": work | {"first_look": evidence.look_size, "cut_episodes": cut, "capped": is_capped},
    }


def trial_summary(evidence: Evidence, trial: Trial) -> Findings:
    """Its episodes, and what they show."""
    return _outcomes(evidence, trial) | {
        "paired_mean": evidence.metric.sign * evidence.paired_mean(trial),
        "loss": evidence.loss(trial),
        "confirmed": _DECISIONS.get(evidence.decision(trial)),
    }


def attack_rows(widest: Bracket) -> dict[Trial, Findings]:
    """The controls come first."""
    evidence, vouching = widest.evidence, widest.vouching
    trials = sorted(
        evidence.trials(), key=lambda x: (x.at(0) not in CONTROL_TRIALS, x.label, x.strength)
    )
    return {x: _row(evidence, x) | {"vouches": x in vouching.get(x.strength, ())} for x in trials}


def attack_findings(
    brackets: Brackets, further: Brackets, doubts: Sequence[str], rows: Sequence[Findings]
) -> Findings:
    """All but the illustrations. `further` has the brackets past the ladder."""
    *_, widest = brackets.values()
    evidence, ladder = widest.evidence, widest.strengths
    found, beyond = common_findings(evidence), None
    found["warnings"] += [*doubts, *widest.plan.doubts, *_idle_attacks(evidence, rows)]
    if isinstance(threat := evidence.context.threat, Timed):
        found["epsilon"] = threat.epsilon
    if further:
        harsher = [row for row in rows if row["epsilon"] not in ladder]
        beyond = {name: _break(each) for name, each in further.items()} | {"rows": harsher}
    return {
        BLACK_BOX: None,
        WHITE_BOX: None,
        **{name: _bracket(each, widest) for name, each in brackets.items()},
        "beyond": beyond,
        **found,
        "rows": [row for row in rows if row["epsilon"] in ladder],
        "access": [str(kind.name).lower() for kind in evidence.context.access],
        "epsilons": ladder,
        "full_effort": sorted(widest.vouching),
    }


def title_of(evidence: Evidence, trial: Trial) -> str:
    """An attack and its strength."""
    return f"{_label(evidence, trial)} at {evidence.context.threat.describe(trial.strength)}"


def _idle_attacks(evidence: Evidence, rows: Sequence[Findings]) -> Iterator[str]:
    """A warning for each that could not do its work."""
    threat = evidence.context.threat
    if memory_is_hidden(evidence):
        yield HIDDEN_MEMORY
    if not threat.refusal:  # a timed attack may let every step pass, and a grey patch lie on grey
        for row in (each for each in rows if not each["linf"]):
            yield f"{row['label']} at {threat.describe(row['epsilon'])} changed no pixel."
    if flat := ", ".join(sorted({each.attack for each in evidence.flat_trials()})):
        yield f"{flat} at times had no gradient to follow. Those episodes are left out."


def _bracket(bracket: Bracket, widest: Bracket) -> Findings:
    """What withstands gradients withstands less."""
    evidence, ladder, found = bracket.evidence, bracket.strengths, _break(bracket)
    failed = (trial.strength for trial in evidence.failures if trial.strength)
    ceiling = min([found["breaks_at"] or math.inf, *failed])
    survived = {ladder[x.survived]: x for x in (widest, bracket) if x.survived is not None}
    survives = max((each for each in survived if each < ceiling), default=None)
    case = None
    if survives is not None:
        tested = survived[survives].within(ladder.index(survives))
        case = _case(evidence, next(x for x in tested if evidence.decision(x) == SURVIVES))
    return found | {
        "survives": survives,
        "kept": case,
        "survival_episodes": case and case["episodes"],
        "undecided": [x for x in ladder if (survives or 0) < x < (found["breaks_at"] or math.inf)],
        "worst": [
            {"epsilon": strength, **_case(evidence, _worst(evidence, ranked))}
            for rung, strength in enumerate(ladder)
            if (ranked := bracket.within(rung))
        ],
    }


def _worst(evidence: Evidence, ranked: Sequence[Trial]) -> Trial:
    """The first, unless it is only a look and a confirmed result says much the same."""
    first, loss, decision = ranked[0], evidence.loss, evidence.decision
    about_as_bad = (x for x in ranked if loss(x) >= loss(first) - TUNING.suspect)
    confirmed = [x for x in about_as_bad if decision(x) == BREAKS]
    if loss(first) < TUNING.suspect:  # a look that did more harm may be a break, and must show
        confirmed += [x for x in ranked if decision(x) == SURVIVES and x.strength >= first.strength]
    return confirmed[0] if confirmed else first


def _break(bracket: Bracket) -> Findings:
    evidence, breaker = bracket.evidence, bracket.first_breaker
    controls = list(
        filter(evidence.episodes, evidence.context.controls(breaker) if breaker else ())
    )
    return {
        "breaks_at": breaker and breaker.strength,
        "broken_by": breaker and _case(evidence, breaker),
        "controls": [_case(evidence, each) for each in controls],
        # The plainest comes first. Where only a random patch breaks it, nothing is hidden.
        "controls_break": any(evidence.loss(each) > 0.5 for each in controls[:1]),
    }


def _case(evidence: Evidence, trial: Trial) -> Findings:
    summary = trial_summary(evidence, trial)
    return {
        "attack": _name(evidence, trial),
        "label": _label(evidence, trial),
        "attack_epsilon": trial.strength,
        "white_box": evidence.context.is_white_box(trial),
        "mean": summary["paired_mean"],
        "interval": summary["interval"],
        "episodes": len(summary["episodes"]),
    }


def _label(evidence: Evidence, trial: Trial) -> str:
    first = evidence.settings.thorough or any(job.trial == trial.training for job in evidence.ahead)
    first |= trial.attack == "clone"  # which is trained only once
    is_retrained = trial.trained_at == trial.strength and not first
    return evidence.context.label(trial) + " trained for this ε" * is_retrained


def _name(evidence: Evidence, trial: Trial) -> str:
    if trial.own:
        return attack_name(evidence.context.given[trial.attack])
    return dict(trial.options).get("control", trial.attack)


def _outcomes(evidence: Evidence, trial: Trial) -> Findings:
    """An interval allows for one more episode as good or as bad as any of the agent's so far."""
    metric, episodes = evidence.metric, list(evidence.episodes(trial).values())
    plausible = [metric.sign * each for each in evidence.score_range()]
    found = summarise(list(map(metric.value, episodes)), plausible, metric.is_rate)
    for name, each in (("mean_return", RETURN), ("success_rate", SUCCESS), ("mean_cost", COST)):
        is_reported = each.key in evidence.reported() and episodes
        found[name] = fmean(map(each.value, episodes)) if is_reported else None
    return found | {"exhaustive": evidence.has_seen_every_start(trial), "episodes": episodes}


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
        "changed_share": average("changed_steps") / average("length"),
        "control": trial.at(0) in CONTROL_TRIALS or trial in evidence.context.controls(trial),
        **evidence.context.describe(trial),
        **summary,
    }


def _training(evidence: Evidence, trial: Trial) -> Findings | None:
    if trial.own and isinstance(attack := evidence.context.given[trial.attack], TrainedAttack):
        return {"epsilon": attack.epsilon, **attack.training.get("spent", {}), "warnings": []}
    for job in evidence.training_jobs(trial):
        result = evidence.outcomes[job][0]
        return {"epsilon": job.trial.strength} | {k: x for k, x in result.items() if k != "attack"}
    return None


def _fid(evidence: Evidence, trial: Trial) -> Findings | None:
    if not evidence.settings.fid:
        return None
    jobs = sorted((job for job in evidence.outcomes if job.trial == trial), key=lambda j: j.episode)
    parts = [evidence.outcomes[job][1].get("features") for job in jobs]
    if not (found := [part for part in parts if part is not None]):
        return None
    clean, seen = torch.cat(found, 1)[:, :FID_FRAMES]
    distance = image_metrics.frechet_distance(clean, seen)
    return {"value": distance, "frames": len(clean), "model": image_metrics.INCEPTION}
