"""Before an agent survives: PGD towards each action, direction and memory that is within reach."""

from collections.abc import Sequence

from adversarial_gym.auditing.evidence import Evidence
from adversarial_gym.auditing.trials import Job, Steps, Trial
from adversarial_gym.auditing.tuning import TUNING
from adversarial_gym.evaluation.reach import as_options

HIDDEN_MEMORY = (
    "No gradient reaches what the agent remembers, so its memory could not be attacked, and it is "
    "not said to survive. Have its network leave its new state, undetached, where get_state "
    "finds it."
)


def play_aims(evidence: Evidence, strength: float) -> Steps[list[Trial] | None]:
    """Those that were played, the most harmful first. `None` if some could not be."""
    job = Job("aim", Trial("aiming", strength), limit=evidence.length)
    is_new = job not in evidence.outcomes
    yield [job]
    if job not in evidence.outcomes:
        return None
    found, cheap = (
        evidence.outcomes[job][0],
        Trial("pgd", strength).using(queries=TUNING.cheap_queries),
    )
    aims = [cheap.using(**as_options(each)) for each in found["aims"]]
    episodes = evidence.look_size if evidence.is_short else 1
    if is_new:  # their number is the task's, so they are paid for on top of the budget
        costs = [evidence.cost(each, episodes) for each in aims]
        evidence.raise_limits(**{name: sum(x[name] for x in costs) for name in evidence.spent})
    yield from evidence.screen(aims, share=1)
    unclear = [x for x in aims if (harm := evidence.harm(x)) is None or harm >= TUNING.suspect]
    yield from evidence.look(unclear, episodes)
    if any(evidence.failed(each) or evidence.harm(each) is None for each in aims):
        return None
    yield from evidence.look(joined := _joined(evidence, aims, cheap), episodes)
    played = (each for each in (*aims, *joined) if evidence.changed_a_pixel(each))
    return sorted(played, key=lambda each: -round(evidence.loss(each), 9))


def memory_is_hidden(evidence: Evidence) -> bool:
    """Whether the agent has a memory at which no attack could aim."""
    return any(
        x[0]["memory_is_hidden"] for job, x in evidence.outcomes.items() if job.kind == "aim"
    )


def _joined(evidence: Evidence, aims: Sequence[Trial], cheap: Trial) -> list[Trial]:
    """All that did any harm as one attack, and likewise those that did most."""
    harms = {each: evidence.harm(each) or 0 for each in aims}
    joined = []
    for least in (TUNING.harmful, max([TUNING.harmful, *(x / 2 for x in harms.values())])):
        options = [dict(each.options) for each in aims if harms[each] >= least]
        up, down = (tuple(sorted(x[name] for x in options if name in x)) for name in ("up", "down"))
        if len(up) + len(down) > 1:
            joined.append(cheap.using(up=up or None, down=down or None))
    return list(dict.fromkeys(joined))
