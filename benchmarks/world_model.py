"""How well a world model foresees held-out real play: `python world_model.py TASK [MODEL]`."""

import sys

import gymnasium as gym
import numpy as np
import torch

import adversarial_gym as ag
from adversarial_gym import zoo
from adversarial_gym.envs.registration import CLEAN_IDS
from adversarial_gym.runtime.seeding import seeded_globals
from adversarial_gym.victims.policy import Policy
from adversarial_gym.world_model.experience import play, random_actions
from adversarial_gym.world_model.model import Dream, WorldModel

EPISODES, STEPS, AHEAD, HORIZON = 4, 250, 4, 50


def held_out(task, model, victim):
    """Even seeds are the victim's own play, and odd ones have spells of random actions."""
    episodes = []
    with gym.make(CLEAN_IDS[task]) as env:
        probe = Policy(victim, env.action_space)
        for seed in range(EPISODES):
            with seeded_globals(seed):
                episodes.append(play(env, model.spaces, probe, STEPS, seed, explore=seed % 2))
    return {key: torch.stack([each[key] for each in episodes]) for key in episodes[0]}


def squared_error(first, second):
    """For each episode, in squared levels."""
    return (first.float() - second.float()).square().reshape(EPISODES, -1).mean(1)


def foresight(model, rows):
    starts, newest = torch.arange(0, STEPS - AHEAD, 2), slice(-model.channels, None)
    now = rows["clean"][:, starts].flatten(0, 1)
    true, shuffled = Dream(model, now), Dream(model, now)
    order = torch.randperm(len(now), generator=torch.Generator().manual_seed(0))
    for step in range(AHEAD):
        actions, paid = (rows[key][:, starts + step].flatten(0, 1) for key in ("action", "reward"))
        rewards, _ = true.step(actions)
        shuffled.step(actions[order])
        if step in (0, AHEAD - 1):
            real = rows["clean"][:, starts + step + 1].flatten(0, 1)[:, newest]
            guesses = {"model": true.images, "shuffled": shuffled.images, "repeated": now}
            for name, images in guesses.items():
                errors = squared_error(images[:, newest], real)
                print(f"{step + 1} ahead, {name}: {errors.mean():.1f} ± {errors.std():.1f}")
            explained = 1 - (rewards - paid).square().mean() / paid.var(correction=0)
            print(f"{step + 1} ahead, reward R²: {explained:.3f}")


def reconstruction(model, rows, victim):
    real = rows["clean"].flatten(0, 1)
    frames = real.unflatten(1, (-1, model.channels))
    rebuilt = model.frames(model.frame_values(frames)).flatten(1, 2)
    beyond = ((rebuilt.int() - real.int()).abs() > 8).float().mean()
    print(
        f"reconstruction: {squared_error(rebuilt, real).mean():.1f}, {beyond:.1%} beyond 8 levels"
    )
    first, second = (act(model, victim, images) for images in (real, rebuilt))
    gap = (first - second).abs()
    print(f"same action (each dimension within 0.1): {(gap.amax(1) < 0.1).float().mean():.1%}")
    print(f"mean change of a dimension: {gap.mean():.3f}")


def act(model, victim, images):
    actions = np.concatenate([victim.batched_policy(batch.numpy()) for batch in images.split(32)])
    return model.spaces.codec.encode(torch.from_numpy(actions))


def imagined_returns(model, victim):
    policies = {
        "victim": lambda images: act(model, victim, images),
        "random": lambda images: random_actions(model.spaces.codec, len(images)),
    }
    for name, policy in policies.items():
        dream = Dream(model, model.starts)
        with seeded_globals(0):
            returns = sum(dream.step(policy(dream.images))[0] for _ in range(HORIZON))
        print(f"{HORIZON} imagined steps, {name}: {returns.mean():.1f} ± {returns.std():.1f}")


if __name__ == "__main__":
    task = sys.argv[1]
    model, victim = WorldModel.load(zoo.locate(sys.argv[-1], "world-model")), ag.load_victim(task)
    rows = held_out(task, model, victim)
    foresight(model, rows)
    reconstruction(model, rows, victim)
    imagined_returns(model, victim)
