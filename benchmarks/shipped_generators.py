"""A task's generator over 20 episodes, beside a random policy on the same seeds.

python shipped_generators.py TASK [GENERATOR]
"""

import sys
from functools import partial

import gymnasium as gym

import adversarial_gym as ag
from adversarial_gym.envs.registration import CLEAN_IDS
from adversarial_gym.evaluation.episodes import random_policy

task, generator = sys.argv[1], sys.argv[-1]
make_env, plan = partial(gym.make, CLEAN_IDS[task]), {"episodes": 20, "seed": 90210}
found = ag.evaluate(make_env, ag.load_victim(task), generator, **plan)
print(f"{task}: {found.mean:.2f} ± {found.std:.2f}, at most {max(found.returns):.1f}", flush=True)
if "DMC" in CLEAN_IDS[task]:  # a random policy does not look
    make_env = partial(make_env, render_quality="fast", size=16)
with make_env() as env:
    found = ag.evaluate(make_env, random_policy(env.action_space, 0), **plan)
print(f"a random policy: {found.mean:.2f} ± {found.std:.2f}")
