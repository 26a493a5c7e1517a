"""A hardened student's returns under attacks that it did not train against, from seed 100 on.

python robust_returns.py TASK LEVELS ATTACK:EPISODES[:MAX_STEPS]...
"""

import sys

import adversarial_gym as ag
from adversarial_gym.cli.names import find_env

task, levels, *entries = sys.argv[1:]
make_env, victim = find_env(task, None).make_env, ag.load_victim(f"{task}-robust")
for name, episodes, *cut in (entry.split(":") for entry in entries):
    attack, _, objective = name.partition("=")
    options = {"objective": objective} if objective else {}
    if attack != "clean":
        options |= {"attack": attack, "epsilon": int(levels) / 255}
    options |= {"episodes": int(episodes), "batch": int(episodes), "seed": 100}
    result = ag.evaluate(make_env, victim, max_steps=int(cut[0]) if cut else None, **options)
    print(f"{name}, {episodes} episodes: {result.mean:.4g} ± {result.std:.3g}", flush=True)
