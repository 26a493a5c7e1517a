"""Each attack's time for one attacked step, in one run: `python attack_time.py TASK [ATTACK ...]`.

The attacks take turns on the same stored frames, so the env's own time is left out.
"""

import sys
import time

import numpy as np
from frames import Slideshow, sample

import adversarial_gym as ag

task, names = sys.argv[1], sys.argv[2:] or ["seba", "pgd", "square"]
victim = ag.load_victim(task)
frames = sample(task, victim, count=16, every=2)
wrappers = {
    name: ag.AdversarialObservationWrapper(
        Slideshow(task, frames), task if name == "seba" else name, victim=victim
    )
    for name in names
}
milliseconds = {name: [] for name in names}
for turn in range(5):
    for name, wrapper in wrappers.items():
        wrapper.reset(seed=turn)
        start, steps = time.perf_counter(), 0
        while time.perf_counter() - start < 0.3:
            wrapper.step(None)
            steps += 1
        milliseconds[name].append(1000 * (time.perf_counter() - start) / steps)
for name, times in milliseconds.items():
    ratio = np.mean(times) / np.mean(milliseconds[names[0]])
    print(f"{name}: {np.mean(times):.2f} ± {np.std(times, ddof=1):.2f} ms ({ratio:.0f}x)")
