"""Two checks of the natural audit.

python natural_checks.py indifferent [AUDITS]      how often it finds a break that is not there
python natural_checks.py REPORT ENV VICTIM [QUALITY]   whether its breaks replay on fresh seeds
"""

import sys
from functools import partial

import gymnasium as gym
import numpy as np

import adversarial_gym as ag
from adversarial_gym.cli.names import find_env, find_victim

FRESH_SEED, EPISODES = 5000, 2
LUCK = np.random.default_rng(0)  # its own, so that pairing by seed cannot cancel it


class Told(gym.Env):
    """The answer lies beside the image. An episode is one step."""

    observation_space = gym.spaces.Dict(
        image=gym.spaces.Box(0, 255, (3, 16, 16), np.uint8), answer=gym.spaces.Discrete(4)
    )
    action_space = gym.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        image = self.np_random.integers(256, size=(3, 16, 16), dtype=np.uint8)
        self.shown = {"image": image, "answer": int(self.np_random.integers(4))}
        return self.shown, {}

    def step(self, action):
        return self.shown, float(action == self.shown["answer"]), True, False, {}


def slips_by_chance(observation):
    slips = LUCK.random() < 0.15
    return (observation["answer"] + slips) % 4


def count_false_breaks(audits=100):
    wrong = undecided = 0
    for seed in range(0, 1000 * int(audits), 1000):
        options = {"threat": "natural", "seed": seed, "workers": 0, "progress": False}
        found = ag.audit(Told, slips_by_chance, **options).findings
        wrong += bool(found["combination"] or any(x["rung"] for x in found["factors"].values()))
        undecided += not found["has_advantage"]
    print(f"Of {audits} audits, {wrong} found a break, and {undecided} gave no verdict.")


def replay(report, env, victim, quality=None):
    found, source = ag.load_report(report).findings, find_env(env, quality)
    policy = find_victim(victim, source, None)
    changes = [{name: x["breaks_at"]} for name, x in found["factors"].items() if x["rung"]]
    for change in changes + [each["arguments"] for each in [found["combination"]] if each]:
        make_env = partial(
            lambda change: ag.NaturalShiftWrapper(source.make_env(), **change), change
        )
        result = ag.evaluate(make_env, policy, episodes=EPISODES, seed=FRESH_SEED)
        print(change, np.round(result.returns), result.mean < found["threshold"], flush=True)


if __name__ == "__main__":
    count_false_breaks(*sys.argv[2:]) if sys.argv[1] == "indifferent" else replay(*sys.argv[1:])
