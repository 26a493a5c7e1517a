"""Refusing to resume an audit with another agent, which no setting would show."""

from contextlib import closing

import torch

from adversarial_gym.agents.attack_training.collection import collect, unchanged
from adversarial_gym.agents.attack_training.fingerprint import matches_fingerprint, take_fingerprint
from adversarial_gym.agents.attack_training.task import Task
from adversarial_gym.core.env_factory import build_env
from adversarial_gym.core.epsilon import EpsilonBox
from adversarial_gym.core.errors import CheckpointError
from adversarial_gym.core.probe import Probe
from adversarial_gym.core.queries import Counter
from adversarial_gym.core.run_directory import RunDirectory
from adversarial_gym.core.seeding import derive_seed, seeded_globals
from adversarial_gym.evaluation.audits.jobs import Context

_STEPS = 64


@torch.no_grad()
def check_same_agent(context: Context, run: RunDirectory) -> None:
    plan, seed = context.plan, derive_seed(context.plan.seed, "identity")
    with seeded_globals(seed), closing(build_env(context.make_env)) as env:
        box = EpsilonBox(context.image, plan.epsilons[0])
        task = Task(box, Probe(context.victim, env.action_space, Counter("victim queries")))
        if not run.has("agent"):
            (rollout,) = collect(env, task, unchanged, _STEPS, seed)
            run.save("agent", take_fingerprint(task, rollout.rows))
        elif (stored := run.load("agent")) and not matches_fingerprint(task, stored):
            raise CheckpointError(
                f"{run.path} audited another agent: {context.victim.name} acts differently on "
                "the frames stored there. Use a new folder."
            )
