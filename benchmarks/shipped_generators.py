"""A task's generator over 20 episodes, beside a random policy on the same seeds.

python shipped_generators.py TASK [GENERATOR]
"""

import sys
from functools import partial

import gymnasium as gym

import adversarial_gym as ag
from adversarial_gym.envs.registration import CLEAN_IDS
from adversarial_gym.evaluation.statistics import summarise
from adversarial_gym.playing.conditions import AT_RANDOM
from adversarial_gym.playing.engine import Request
from adversarial_gym.playing.entrance import open_engine

task, generator = sys.argv[1], sys.argv[-1]
make_env, victim = partial(gym.make, CLEAN_IDS[task]), ag.load_victim(task)
found = ag.evaluate(make_env, victim, generator, episodes=20, seed=90210)
print(f"{task}: {found.mean:.2f} ± {found.std:.2f}, at most {max(found.returns):.1f}", flush=True)
if "DMC" in CLEAN_IDS[task]:  # a random policy does not look
    make_env = partial(make_env, render_quality="fast", size=16)
with open_engine(make_env, victim) as engine:
    guessed = engine.play([Request(AT_RANDOM, 90210 + n) for n in range(20)])
found = summarise([each.total for each in guessed])
print(f"a random policy: {found['mean']:.2f} ± {found['std']:.2f}")
