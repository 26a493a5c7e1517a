"""Each heuristic of SEBA's default objective left out in turn, on small budgets.

python seba_ablations.py TASK SEEDS [HEURISTIC...]
"""

import sys
import warnings
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import gymnasium as gym
import third_party

import adversarial_gym as ag
from adversarial_gym.adversaries import cloning
from adversarial_gym.adversaries.seba import exploration, shadow_policy
from adversarial_gym.envs.registration import CLEAN_IDS

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import toys

TRAINER = shadow_policy.ShadowPolicyTrainer
PATCHES = {
    "pattern": patch.object(shadow_policy, "_PATTERN_STEP", 0),
    "control": patch.object(TRAINER, "prepare", lambda _: []),
    "clearing": patch.object(TRAINER, "_retire_pattern", lambda _: None),
    "haste": patch.object(shadow_policy, "_RATE_WITHOUT_PATTERN", 1),
    "trust": patch.object(TRAINER, "_trust", lambda _: 1.0),
    "habit": patch.object(shadow_policy, "_HABIT", 0),
    "pairs": patch.object(cloning, "_WITHIN_A_FRAME", 0),
    "growth": patch.object(shadow_policy, "adapt_probe_size", lambda *_: 1.0),
    "evenness": patch.object(shadow_policy, "evenly", lambda x, _: shadow_policy._unit(x)),
    "bounds": patch.object(shadow_policy, "_not_homeward", lambda gain, _: gain),
    "variety": patch.object(exploration, "vary", lambda changes: changes),
    "patience": patch.object(TRAINER, "_realism_share", lambda _: 1.75),  # its mean
}
SETTINGS = {"value": {"value_weight": 0}, "deviation": {"deviation_weight": 0}, "nothing": {}}


def problem(task):
    """The env, the victim and the budgets."""
    if task.startswith("lamps"):
        discrete = task == "lamps-discrete"
        victim = ag.Victim(toys.lamp_victim(discrete).batched_policy, batched=True)
        return partial(toys.Lamps, discrete), victim, {"env_steps": 1000, "victim_queries": 12_000}
    if task == "bands":
        return partial(toys.Bands, 12), toys.band_policy, {"env_steps": 1000}
    if task.endswith("-drq"):  # such as walker-walk-drq, at the default budgets
        task = task.removesuffix("-drq")
        make_env = partial(ag.make_dmc, *task.split("-"), render_quality="fast")
        return make_env, third_party.drq(task), {}
    if task in ("pong", "freeway"):
        make_env = partial(gym.make, CLEAN_IDS[task], max_episode_steps=500)
        return make_env, ag.load_victim(task), {"env_steps": 4000, "epsilon": 4 / 255}
    make_env = partial(gym.make, CLEAN_IDS[task], render_quality="fast", max_episode_steps=100)
    epsilon = 2 / 255 if task.startswith("walker") else 4 / 255
    return make_env, ag.load_victim(task), {"env_steps": 1400, "epsilon": epsilon}


warnings.simplefilter("ignore", ag.AttackWarning)
task, seeds, *names = sys.argv[1:]
make_env, victim, budgets = problem(task)
for name in names or [*SETTINGS, *PATCHES]:
    rounds = {"rounds": 6} if task in CLEAN_IDS else {}
    config, returns = ag.SEBAConfig(**rounds, **SETTINGS.get(name, {})), []
    for seed in range(int(seeds)):
        with nullcontext() if name in SETTINGS else PATCHES[name]:
            attack = ag.train_seba(
                make_env, victim, seed=seed, config=config, progress=False, **budgets
            )
        returns.append(ag.evaluate(make_env, victim, attack, episodes=5).mean)
    print(f"{task} without {name}:", *(f"{each:.1f}" for each in returns), flush=True)
