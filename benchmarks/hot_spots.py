"""Where the time goes: `python hot_spots.py TASK [train] [evaluate] [audit]`.

Prints each workload's seconds under the profiler, and the functions that take most of them.
"""

import cProfile
import pstats
import sys

import gymnasium as gym

import adversarial_gym as ag
from adversarial_gym.envs.registration import CLEAN_IDS

task, victim = sys.argv[1], ag.load_victim(sys.argv[1])
train_seba, audit = ag.train_seba, ag.audit  # imported now, and not under the profiler
small = {"episodes": 2, "max_steps": 200, "epsilons": [4 / 255], "workers": 0, "progress": False}


def make_env() -> gym.Env:
    return gym.make(CLEAN_IDS[task])


workloads = {
    "train": lambda: train_seba(make_env, victim, env_steps=1000, progress=False),
    "evaluate": lambda: ag.evaluate(make_env, victim, task, episodes=2, max_steps=500),
    "audit": lambda: audit(make_env, victim, attacks=[], trained=[task], **small),
}
for name in sys.argv[2:] or workloads:
    with cProfile.Profile() as profile:
        workloads[name]()
    stats = pstats.Stats(profile).strip_dirs()
    print(f"{name}: {stats.total_tt:.1f} s")
    for (file, _, function), row in sorted(stats.stats.items(), key=lambda e: -e[1][2])[:12]:
        print(f"{row[2] / stats.total_tt:6.0%} {row[0]:7} calls  {function} ({file})")
