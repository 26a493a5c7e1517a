"""An evaluated step's time in each size of batch: `python batches.py TASK ATTACK [ATTACK ...]`."""

import sys
import time

import gymnasium as gym
import numpy as np

import adversarial_gym as ag
from adversarial_gym.envs.registration import CLEAN_IDS

task, victim = sys.argv[1], ag.load_victim(sys.argv[1])


class Stopwatch:
    """Times whole steps between decisions, which leaves out building and resetting the envs."""

    def __init__(self, batch: int) -> None:
        self._batch, self._times = batch, []

    def __call__(self, env: gym.Env, observation: object) -> None:
        self._times.append(time.perf_counter())

    def milliseconds(self) -> float:
        return 1000 * np.diff(self._times[:: self._batch]).mean() / self._batch


for attack in sys.argv[2:]:
    times = {batch: [] for batch in (1, 3, 10)}
    for turn in range(3):
        for batch, found in times.items():
            watch = Stopwatch(batch)
            options = {"episodes": batch, "batch": batch, "seed": turn, "watch": watch}
            steps = 1 + 10 // batch
            ag.evaluate(
                lambda: gym.make(CLEAN_IDS[task]), victim, attack, max_steps=steps, **options
            )
            found.append(watch.milliseconds())
    cells = (f"{n}: {np.mean(ms):.1f} ± {np.std(ms, ddof=1):.1f} ms" for n, ms in times.items())
    print(attack, *cells, sep="   ")
