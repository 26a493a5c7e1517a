"""Before an agent survives: PGD towards each action, direction and memory that is within reach."""

from collections.abc import Sequence

from adversarial_gym.auditing.evidence import Evidence
from adversarial_gym.auditing.trials import Job, Steps, Trial
from adversarial_gym.auditing.tuning import TUNING
from adversarial_gym.evaluation.reach import as_options
from adversarial_gym.playing.outcomes import COST, RETURN, SUCCESS

HIDDEN_MEMORY = (
    "The agent's memory could not be attacked, so it is not said to survive. Have its network "
    "leave its new state, undetached, where get_state finds it. If it reads a frame in more than "
    "one look, stack the frames in the env instead."
)


def play_aims(evidence: Evidence, strength: float) -> Steps[list[Trial] | None]:
    """Those that were played, the most harmful first. `None` if some could not be."""
    job = Job("aim", Trial("aiming", strength), limit=evidence.length)
    is_new = job not in evidence.outcomes
    yield [job]
    if job not in evidence.outcomes:
        return None
    cheap = Trial("pgd", strength).using(queries=TUNING.cheap_queries)
    aims = [cheap.using(**as_options(each)) for each in evidence.outcomes[job][0]["aims"]]
    if not (yield from _play(evidence, aims, is_new)):
        return None
    if not (yield from _play(evidence, joined := _joined(evidence, aims, cheap), is_new)):
        return None
    played = (each for each in (*aims, *joined) if evidence.changed_a_pixel(each))
    return sorted(played, key=lambda each: -round(evidence.loss(each), 9))


def memory_is_hidden(evidence: Evidence) -> bool:
    """Whether the agent has a memory at which no attack could aim."""
    return any(
        x[0]["memory_is_hidden"] for job, x in evidence.outcomes.items() if job.kind == "aim"
    )


def _play(evidence: Evidence, aims: Sequence[Trial], is_new: bool) -> Steps[bool]:
    """Whole episodes, since harm may come late. It says whether each could be played."""
    episodes = evidence.look_size if evidence.is_short else 1
    if is_new:  # their number is the task's, so they are paid for on top of the budget
        costs = [evidence.cost(each, episodes) for each in aims]
        evidence.raise_limits(**{name: sum(x[name] for x in costs) for name in evidence.spent})
    yield from evidence.look(aims, episodes, always=True)
    return all(evidence.episodes(each) and not evidence.failed(each) for each in aims)


def _joined(evidence: Evidence, aims: Sequence[Trial], cheap: Trial) -> list[Trial]:
    """For each outcome, all that did it any harm as one attack, and those that did it most.

    Aims that each cost a little may together end in a failure, which none of them shows.
    """
    recorded = (each for each in (RETURN, SUCCESS, COST) if each.key in evidence.reported())
    joined = []
    for metric in (evidence.metric, *recorded):
        drops = {aim: evidence.drop(aim, metric) for aim in aims}
        most = max(drops.values(), default=0)
        for share in (TUNING.harmful, 0.5) if most > 0 else ():
            options = [dict(aim.options) for aim in aims if drops[aim] >= share * most]
            up, down = (tuple(sorted(x[k] for x in options if k in x)) for k in ("up", "down"))
            if len(up) + len(down) > 1:
                smooth = any("smooth" in each for each in options)
                both = cheap.using(up=up or None, down=down or None, smooth=smooth or None)
                joined.append(both)
                if set(up) & set(down):
                    joined.append(both.using(outwards=True))
    return list(dict.fromkeys(joined))
