"""The paper's Table 5: `python targeted.py TASK ENV_STEPS VICTIM_QUERIES`."""

import sys
from functools import partial

import gymnasium as gym

import adversarial_gym as ag
from adversarial_gym.envs.registration import CLEAN_IDS

TARGETS = {
    "cheetah-run": ag.Target(dimension=3, low=0.3, high=0.5),
    "walker-walk": ag.Target(dimension=4, low=-0.6, high=-0.4),
    "walker-run": ag.Target(dimension=1, low=-0.7, high=-0.5),
    "reacher-hard": ag.Target(dimension=1, low=0.0, high=0.2),
    "hopper-stand": ag.Target(dimension=2, low=0.6, high=0.8),
}
task, env_steps, queries = sys.argv[1], *map(int, sys.argv[2:])
make_env = partial(gym.make, CLEAN_IDS[task], render_quality="fast")
victim, target = ag.load_victim(task), TARGETS[task]
seba = ag.train_seba(
    partial(make_env, max_episode_steps=200),  # it must meet many starts
    victim,
    env_steps=env_steps,
    victim_queries=queries,
    target=target,
    config=ag.SEBAConfig(discriminator=False, rounds=10),
)
for attack, episodes, steps in ((seba, 5, 500), (None, 2, 500), ("pgd", 2, 40), ("critic", 2, 40)):
    result = ag.evaluate(
        make_env, victim, attack, episodes=episodes, max_steps=steps, target=target
    )
    print(task, attack, *(f"{share:.1%}" for share in result.on_target), flush=True)
