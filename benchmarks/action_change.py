"""How far each per-step attack moves the victim's action, beside the controls.

python benchmarks/action_change.py cheetah-run 8
"""

import sys

import numpy as np
from frames import attacked, load, sample

from adversarial_gym.attacks.registry import ATTACK_NAMES, TRAINED


def main(task: str, levels: int) -> None:
    victim = load(task)
    frames = sample(task, victim, count=50, every=10)
    clean = victim.batched_policy(frames)
    print(f"{task}, {levels}/255, {len(frames)} frames: mean and standard deviation of the")
    print("action's L2 distance" if clean.ndim > 1 else "share of changed actions")
    for name in (name for name in ATTACK_NAMES if name not in TRAINED):
        seen = attacked(task, frames, name, victim=victim, epsilon=levels / 255)
        actions = victim.batched_policy(seen)
        moved = np.linalg.norm(actions - clean, axis=1) if clean.ndim > 1 else actions != clean
        print(f"{name:14} {moved.mean():.2f} ± {moved.std(ddof=1):.2f}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
