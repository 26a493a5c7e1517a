"""A hardened student's returns under each attack of the thorough audit, from seed 100 on.

Those that learn are trained against it, with that audit's settings. By default, all play.
"""

import argparse
from collections import defaultdict
from concurrent.futures import as_completed

import numpy as np
from loky import ProcessPoolExecutor

import adversarial_gym as ag
from adversarial_gym.attacks.registry import ATTACK_NAMES, TRAINED
from adversarial_gym.cli.names import find_env

FIRST_SEED, TRAINING_STEPS = 100, 20_000
EVERY = ["clean", *ATTACK_NAMES, *(f"pgd={aim}" for aim in ("worst", "hold", "hold-opposite"))]


def play(args, name, seeds):
    make_env = find_env(args.task, None).make_env
    victim = ag.load_victim(args.student, device=args.device)
    (attack, _, objective), epsilon = name.partition("="), args.levels / 255
    options = {"objective": objective} if objective else {}
    if attack in TRAINED:
        sizes = {"epsilon": epsilon, "env_steps": TRAINING_STEPS, "progress": False}
        attack = (
            ag.train_seba(make_env, victim, **sizes)
            if attack == "seba"
            else ag.train_adversary(attack, make_env, victim, **sizes)
        )
    if attack != "clean":
        options |= {"attack": attack, "epsilon": epsilon}
    options |= {"episodes": len(seeds), "batch": len(seeds), "seed": seeds[0]}
    return name, list(ag.evaluate(make_env, victim, **options).returns)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task")
    parser.add_argument("student")
    parser.add_argument("levels", type=int, help="ε, in 255ths")
    parser.add_argument("attacks", nargs="*", default=EVERY, help="such as square or pgd=hold")
    parser.add_argument("--episodes", type=int, default=10)
    parser.add_argument("--batch", type=int, default=10, help="the episodes of one job")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    seeds, returns = range(FIRST_SEED, FIRST_SEED + args.episodes), defaultdict(list)
    with ProcessPoolExecutor(args.workers, env={"OMP_NUM_THREADS": "1"}) as pool:
        jobs = [
            pool.submit(play, args, name, seeds[start : start + size])
            for name in args.attacks
            for size in [args.episodes if name in TRAINED else args.batch]
            for start in range(0, args.episodes, size)
        ]
        for job in as_completed(jobs):
            name, more = job.result()
            own = returns[name] = returns[name] + more
            spread = np.std(own, ddof=1) if len(own) > 1 else 0
            print(f"{name}, {len(own)} episodes: {np.mean(own):.4g} ± {spread:.3g}", flush=True)


if __name__ == "__main__":
    main()
