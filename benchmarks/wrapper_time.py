"""The wrappers' time for each observation, beside the victim's forward pass.

python benchmarks/wrapper_time.py
"""

import time
from collections.abc import Callable

import gymnasium as gym
import numpy as np
import torch
from frames import Slideshow, sample

import adversarial_gym as ag

TASK, ENVS = "cheetah-run", 16


def milliseconds(jobs: dict[str, Callable[[], object]], calls: int) -> dict[str, float]:
    """The median of 15 interleaved timings of each job."""
    timings = {name: [] for name in jobs}
    for _ in range(15):
        for name, job in jobs.items():
            start = time.perf_counter()
            for _ in range(calls):
                job()
            timings[name].append(1000 * (time.perf_counter() - start) / calls)
    return {name: float(np.median(times)) for name, times in timings.items()}


def main() -> None:
    victim = ag.load_victim(TASK)
    frames = sample(TASK, victim, count=16, every=2)
    slides = gym.vector.SyncVectorEnv([lambda: Slideshow(TASK, frames)] * ENVS)
    actions = slides.action_space.sample()
    print(f"{torch.get_num_threads()} threads; milliseconds for each observation")
    for attack in (TASK, "sign-noise"):
        single = ag.AdversarialObservationWrapper(Slideshow(TASK, frames), attack)
        vector = ag.AdversarialVectorWrapper(slides, attack)
        single.reset(seed=0)
        vector.reset(seed=0)
        times = milliseconds(
            {
                "victim": lambda: victim(frames[0]),
                "single": lambda single=single: single.step(None),
                "vector": lambda vector=vector: vector.step(actions),
                "envs": lambda: slides.step(actions),
            },
            calls=20,
        )
        batched = (times["vector"] - times["envs"]) / ENVS
        print(
            f"{attack}: victim {times['victim']:.2f}, wrapper {times['single']:.2f}, "
            f"vector wrapper with {ENVS} envs {batched:.2f} ({batched / times['single']:.2f} of it)"
        )


if __name__ == "__main__":
    main()
