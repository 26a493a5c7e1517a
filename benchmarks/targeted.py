"""The paper's Table 5: `python targeted.py TASK ATTACK...`, where `none` is unattacked."""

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
task, *names = sys.argv[1:]
make_env = partial(gym.make, CLEAN_IDS[task], render_quality="fast")
victim, target = ag.load_victim(task), TARGETS[task]
# Short episodes, since a training must meet many starts.
training = partial(make_env, max_episode_steps=200), victim
options = {"target": target, "progress": False}
for name in names:
    attack, episodes, steps = name, 2, 40
    if name == "seba":
        config = ag.SEBAConfig(discriminator=False, rounds=10)
        budgets = {"env_steps": 8000, "victim_queries": 50_000}
        attack, episodes, steps = (
            ag.train_seba(*training, config=config, **budgets, **options),
            5,
            500,
        )
    elif name == "clone":
        attack, episodes, steps = ag.train_adversary("clone", *training, **options), 5, 500
    elif name == "none":
        attack, steps = None, 500
    sizes = {"episodes": episodes, "max_steps": steps, "workers": 0}
    result = ag.evaluate(make_env, victim, attack, target=target, **sizes)
    print(task, name, *(f"{share:.1%}" for share in result.on_target), flush=True)
