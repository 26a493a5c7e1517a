"""What a uniformly random policy earns on each shipped task, over the seeds 0 to 9."""

from functools import partial

import gymnasium as gym

import adversarial_gym as ag
from adversarial_gym.envs.dmc import DMCStateEnv
from adversarial_gym.envs.registration import CLEAN_IDS, DMC_TASKS

for task, env_id in CLEAN_IDS.items():
    # It looks at nothing, so the DMC tasks need not be drawn.
    simulated = task in DMC_TASKS
    make_env = partial(DMCStateEnv, *task.split("-")) if simulated else partial(gym.make, env_id)
    with make_env() as env:
        actions = env.action_space
    actions.seed(0)
    result = ag.evaluate(make_env, lambda observation, actions=actions: actions.sample())
    print(f"{task}: {result.mean:.1f} ± {result.std:.1f}")
