"""The coverage of a report's intervals, and how often `compare` prefers an agent that is worse."""

import copy
import dataclasses
import sys
from pathlib import Path

import numpy as np

import adversarial_gym as ag
from adversarial_gym.evaluation.statistics import summarise

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from known_answers import Task

DRAWS, SIZES = 400, (6, 10, 48)
OUTCOMES = {
    "Gaussian": (lambda rng, size: rng.normal(50, 10, size), 50),
    "all or nothing": (lambda rng, size: 30.0 * (rng.random(size) < 0.9), 27),
    "exponential": (lambda rng, size: rng.exponential(size=size), 1),
    "log-normal": (lambda rng, size: rng.lognormal(size=size), np.exp(0.5)),
}


def earning(report, returns):
    found = copy.deepcopy(report.findings)
    episodes = zip(found["clean"]["episodes"], returns, strict=False)
    found["clean"]["episodes"] = [episode | {"return": total} for episode, total in episodes]
    return dataclasses.replace(report, findings=found)


if __name__ == "__main__":
    rng = np.random.default_rng(2026)
    for name, (draw, mean) in OUTCOMES.items():
        for size in SIZES:
            found = [summarise(draw(rng, size))["interval"] for _ in range(DRAWS)]
            covered = np.mean([low <= mean <= high for low, high in filter(None, found)])
            print(f"{name}, {size} episodes: {covered:.1%} covered")
    task = Task(0, "choice", 1, 40)  # it earns 1, and a half without its eyes
    options = {"attacks": [], "epsilons": [1 / 255], "workers": 0, "progress": False}
    report = ag.audit(task.factory(), task.victim(), **options)
    for size in SIZES:
        usual, higher = earning(report, [1.0] * size), 0
        for _ in range(100):
            other = earning(report, (1.01 * (rng.random(size) > 0.1)).tolist())
            (clean, *_) = ag.compare({"usual": usual, "other": other}).findings["differences"]
            higher += clean["confirmed"] == "higher"
        print(f"Better nine times in ten, over {size} episodes: higher in {higher} of 100")
