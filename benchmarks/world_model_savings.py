"""Whether imagined steps replace real ones when there are only a few hundred, at equal queries.

python world_model_savings.py SEEDS
"""

import sys
import warnings
from functools import partial

import gymnasium as gym

import adversarial_gym as ag

warnings.simplefilter("ignore", ag.AttackWarning)
make_env = partial(gym.make, "AdvDMC/CheetahRun-v0", render_quality="fast")
victim = ag.load_victim("cheetah-run")
for env_steps, imagines in ((400, False), (800, False), (400, True)):
    config = ag.SEBAConfig(world_model=imagines, world_model_updates=300, discriminator=False)
    budgets, returns = {"env_steps": env_steps, "victim_queries": 4000}, []
    for seed in range(int(sys.argv[1])):
        attack = ag.train_seba(
            make_env, victim, seed=seed, config=config, progress=False, **budgets
        )
        returns.append(ag.evaluate(make_env, victim, attack, episodes=2).mean)
    print(env_steps, "with" if imagines else "without", *(f"{x:.1f}" for x in returns), flush=True)
