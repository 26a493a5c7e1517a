"""Each main call on ale-py's vector env of Pong, at small sizes: `python batched_envs.py`."""

import time
from functools import partial

from ale_py.vector_env import AtariVectorEnv

import adversarial_gym as ag

make_env = partial(AtariVectorEnv, "pong", 8, reward_clipping=False, use_fire_reset=False)
victim, short = ag.load_victim("pong"), {"max_steps": 200, "progress": False}


def evaluate():
    return ag.evaluate(make_env, victim, episodes=8).returns


def audit():
    return ag.audit(make_env, victim, epsilons=[8 / 255], env_steps=1000, **short)


def seba():
    attack = ag.train_seba(make_env, victim, env_steps=1000, progress=False)
    return ag.evaluate(make_env, victim, attack, episodes=8).returns


def harden():
    return ag.harden(make_env, victim, env_steps=800, episodes=2, **short).proof


if __name__ == "__main__":
    for job in (evaluate, audit, seba, harden):
        start = time.perf_counter()
        outcome = job()
        print(f"{job.__name__}: {time.perf_counter() - start:.0f} s\n{outcome}", flush=True)
