"""PPO on Pong with and without a default `RobustnessCallback`: `python callback_time.py STEPS`."""

import sys
import time
from functools import partial

import torch
from stable_baselines3 import PPO

import adversarial_gym as ag

make_env, weights = partial(ag.make_atari, "pong"), []
for callback in (None, ag.RobustnessCallback(make_env)):
    model, began = PPO("CnnPolicy", make_env(), n_epochs=4, seed=0), time.process_time()
    weights.append(model.learn(int(sys.argv[1]), callback=callback).policy.state_dict())
    checks = len(callback.history) if callback else 0
    print(f"{checks} checks: {time.process_time() - began:.0f} s of CPU", flush=True)
torch.testing.assert_close(*weights, rtol=0, atol=0)
print("The weights are the same.")
