"""Steps a second of the real cheetah and of the imagined one, in turns."""

import time
from dataclasses import replace
from statistics import mean, stdev

import gymnasium as gym

import adversarial_gym as ag
from adversarial_gym import zoo
from adversarial_gym.world_model.model import WorldModel

shipped = WorldModel.load(zoo.locate("cheetah-run", "world-model"))
# Untrained weights take the same time.
in_order = WorldModel(shipped.spaces, shipped.channels, replace(shipped.config, parallel=False))
in_order.starts = shipped.starts
envs = {
    "real": gym.make("AdvDMC/CheetahRun-v0"),
    "imagined": gym.make("AdvDMC/CheetahRun-Imagined-v0"),
    "imagined, 64 at once": gym.make_vec("AdvDMC/CheetahRun-Imagined-v0", 64),
    "the same, a token at a time": ag.WorldModelVectorEnv(in_order, 64),
}
rates = {name: [] for name in envs}
for seed in range(5):
    for name, env in envs.items():
        start = time.process_time()
        env.reset(seed=seed)
        for _ in range(25):
            env.step(env.action_space.sample())
        rates[name].append(25 * getattr(env, "num_envs", 1) / (time.process_time() - start))
for name, env in envs.items():
    print(f"{name}: {mean(rates[name]):.0f} ± {stdev(rates[name]):.0f}")
    env.close()
