"""SEBA on cheetah-run with and without the world model, and the ablations of the paper's Table 4.

python seba_variants.py ENV_STEPS SEED VARIANT...
"""

import json
import sys
from functools import partial

import gymnasium as gym

import adversarial_gym as ag
from adversarial_gym.evaluation import image_metrics
from adversarial_gym.evaluation.frames import FrameRecorder
from adversarial_gym.spaces.layout import ImageLayout

VARIANTS = {
    "model": {"world_model": True},
    "no-model": {},
    "no-discriminator": {"world_model": True, "discriminator": False},
    "no-noise": {"world_model": True, "perturb_stage_one": False},
}
env_steps, seed = map(int, sys.argv[1:3])
make_env, victim = partial(gym.make, "AdvDMC/CheetahRun-v0"), ag.load_victim("cheetah-run")
with make_env() as env:
    layout = ImageLayout(env.observation_space)
for name in sys.argv[3:]:
    attack = ag.train_seba(
        partial(make_env, render_quality="fast"),
        victim,
        env_steps=env_steps,
        victim_queries=5 * env_steps,  # equal for all, as in the paper
        seed=seed,
        config=ag.SEBAConfig(**VARIANTS[name]),
    )
    frames = FrameRecorder(layout, 0, 256)

    def watch(env, seen, frames=frames):
        frames.add(env.clean_observation[None], seen[None], 0)

    result = ag.evaluate(make_env, victim, attack, episodes=2, watch=watch)
    psnr = image_metrics.psnr(*frames.pairs())
    row = {"variant": name, "env_steps": env_steps, "seed": seed, "returns": result.returns}
    print(json.dumps(row | {"psnr": psnr}), flush=True)
