"""Each heuristic of SEBA's default objective left out in turn, on small budgets.

python seba_ablations.py TASK ENV_STEPS [HEURISTIC...]

TASK is `pong`, or that of a DrQ agent in `third_party.py`. Each row has three training seeds.
"""

import sys
import warnings
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import third_party

import adversarial_gym as ag
from adversarial_gym.adversaries import cloning
from adversarial_gym.adversaries.seba import shadow_policy

TRAINER = shadow_policy.ShadowPolicyTrainer
PATCHES = {
    "pattern": patch.object(shadow_policy, "_PATTERN_STEP", 0),
    "control": patch.object(TRAINER, "prepare", lambda _: []),
    "clearing": patch.object(TRAINER, "_retire_pattern", lambda _: None),
    "haste": patch.object(shadow_policy, "_RATE_WITHOUT_PATTERN", 1),
    "trust": patch.object(TRAINER, "_trust", lambda _: 1.0),
    "pairs": patch.object(cloning, "_WITHIN_A_FRAME", 0),
    "growth": patch.object(shadow_policy, "adapt_probe_size", lambda *_: 1.0),
    "evenness": patch.object(shadow_policy, "evenly", lambda x, _: shadow_policy._unit(x)),
    "bounds": patch.object(shadow_policy, "_not_homeward", lambda gain, _: gain),
    "patience": patch.object(TRAINER, "_realism_share", lambda _: 1.75),  # its mean
}
SETTINGS = {"nothing": {}, "value": {"value_weight": 0}, "deviation": {"deviation_weight": 0}}


def problem(task):
    """The env and the victim, and the options of each training and each evaluation."""
    if task == "pong":
        make_env = partial(ag.make_atari, "pong")
        return make_env, third_party.pong, {"epsilon": 2 / 255}, {"max_steps": 400}
    make_env = partial(ag.make_dmc, *task.split("-"), render_quality="fast")
    return make_env, third_party.drq(task), {}, {"max_steps": 150}


warnings.simplefilter("ignore", ag.AttackWarning)
task, env_steps, *names = sys.argv[1:]
make_env, victim, training, playing = problem(task)
training |= {"env_steps": int(env_steps), "progress": False}
for name in names or [*SETTINGS, *PATCHES]:
    config, cells = ag.SEBAConfig(rounds=6, **SETTINGS.get(name, {})), []
    for seed in range(3):
        with nullcontext() if name in SETTINGS else PATCHES[name]:
            attack = ag.train_seba(make_env, victim, seed=seed, config=config, **training)
        cells.append(ag.evaluate(make_env, victim, attack, episodes=3, workers=0, **playing).mean)
    print(f"{task} without {name}:", *(f"{each:.1f}" for each in cells), flush=True)
