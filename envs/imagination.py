"""Attack the cheetah agent in episodes that a world model imagines. No simulator runs."""

import gymnasium as gym

import adversarial_gym as ag

EPISODES = 8
victim = ag.load_victim("cheetah-run")
for name, attack in (("clean", None), ("sign-noise", "sign-noise"), ("seba", "cheetah-run")):
    envs = gym.make_vec("AdvDMC/CheetahRun-Imagined-v0", EPISODES)
    if attack is not None:
        envs = ag.AdversarialVectorWrapper(envs, attack)
    observations, _ = envs.reset(seed=0)
    total = 0.0
    for _ in range(50):
        observations, rewards, *_ = envs.step([victim(each) for each in observations])
        total += rewards.mean()
    print(f"{name}: {total:.1f}")
