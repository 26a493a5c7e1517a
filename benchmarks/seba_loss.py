"""The parts of SEBA's default loss, alone and together, on a tenth of the shipped budget.

python benchmarks/seba_loss.py
"""

import gymnasium as gym

import adversarial_gym as ag

LOSSES = {"value": {"deviation_weight": 0}, "deviation": {"value_weight": 0}, "both": {}}


def make_env() -> gym.Env:
    return gym.make("AdvDMC/CheetahRun-v0", render_quality="fast")


def main() -> None:
    victim = ag.load_victim("cheetah-run")
    for name, weights in LOSSES.items():
        config = ag.SEBAConfig(rounds=5, discriminator=False, **weights)
        attack = ag.train_seba(make_env, victim, env_steps=2_000, config=config, progress=False)
        result = ag.evaluate(make_env, victim, attack, episodes=3)
        print(f"{name}: {result.mean:.1f} ± {result.std:.1f}", flush=True)


if __name__ == "__main__":
    main()
