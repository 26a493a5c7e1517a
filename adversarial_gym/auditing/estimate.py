"""Roughly how long an audit's jobs will take, from its clean episodes."""

from collections.abc import Iterable
from contextlib import closing
from statistics import fmean
from timeit import repeat

from adversarial_gym.attacks.registry import TRAINED, attack_class
from adversarial_gym.auditing.jobs import Context
from adversarial_gym.auditing.plan import CLEAN, Job, is_white_box
from adversarial_gym.core.batches import stack
from adversarial_gym.core.counting import CountedVictim
from adversarial_gym.core.rollout import build_env
from adversarial_gym.runtime.seeding import seeded_globals

# On one core: for each step, and for each million bytes of its observation. Fitted to Pong and
# cheetah-run.
_TRAINING_SECONDS = {"seba": (0.012, 0.11), "optimal": (0.002, 0.24), "pa-ad": (0.004, 0.24)}
_QUERY_OVERHEAD = 0.02  # seconds for each million bytes, to build and project a proposal
_SEBA_QUERIES_PER_STEP, _PASSES_PER_GRADIENT, _FID_SECONDS = 5, 3, 35.0
_TIMINGS = 10


def estimate_seconds(context: Context, jobs: Iterable[Job]) -> dict[Job, float]:
    """For each job, on one core."""
    clean = [context.result(cell) for cell in context.plan.cells(CLEAN)]
    episode, length = (
        min(each["seconds"] for each in clean),
        fmean(each["length"] for each in clean),
    )
    query, megabytes = _time_a_query(context), context.image.space.low.size / 1e6

    def seconds(job: Job) -> float:
        if job.kind == "fid":
            return _FID_SECONDS
        if job.kind == "train":
            asking = query * (_SEBA_QUERIES_PER_STEP - 1) * (job.attack == "seba")
            each_step, each_megabyte = _TRAINING_SECONDS[job.attack]
            learning = each_step + each_megabyte * megabytes
            return context.plan.env_steps * (episode / length + asking + learning)
        queries = 0 if job.attack in TRAINED else getattr(attack_class(job.attack)(), "queries", 0)
        passes = _PASSES_PER_GRADIENT if is_white_box(job.attack) else 1
        each = episode + length * queries * (passes * query + _QUERY_OVERHEAD * megabytes)
        return each * len(context.plan.batch_of(job))

    return {job: seconds(job) for job in jobs}


def _time_a_query(context: Context) -> float:
    """For each observation, in the batch that a search asks about."""
    plan, victim = context.plan, context.testbed.victim
    size = min(plan.batch, plan.episodes, plan.search_episodes)
    counted = CountedVictim(victim, context.action_space)
    with seeded_globals(0), closing(build_env(context.testbed.make_env)) as env:
        batch = stack([env.reset(seed=plan.seed)[0]] * size)
        victim.reset()
        # The first calls are slow, so the fastest counts.
        return min(repeat(lambda: counted.actions(batch, size), number=1, repeat=_TIMINGS)) / size
