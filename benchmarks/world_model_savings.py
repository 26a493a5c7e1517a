"""Whether imagined steps can stand in for half of the real ones, on cheetah-run at equal queries.

python world_model_savings.py ENV_STEPS VICTIM_QUERIES SEED...
"""

import sys
from functools import partial

import gymnasium as gym

import adversarial_gym as ag

few, queries, *seeds = map(int, sys.argv[1:])
make_env = partial(gym.make, "AdvDMC/CheetahRun-v0", render_quality="fast")
victim = ag.load_victim("cheetah-run")
for seed in seeds:
    for steps, imagines in ((few, True), (few, False), (2 * few, False)):
        config = ag.SEBAConfig(world_model=imagines, discriminator=False)
        budget = {"env_steps": steps, "victim_queries": queries}
        attack = ag.train_seba(make_env, victim, **budget, seed=seed, config=config, progress=False)
        found = ag.evaluate(make_env, victim, attack, episodes=3, batch=3)
        print(f"seed {seed}, {steps} steps, model {imagines}: {found.mean:.1f}", flush=True)
