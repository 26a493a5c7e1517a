"""The audit command under more workers, real kills and large images.

python audit_scale.py [kills] [disk]
"""

import json
import random
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import gymnasium as gym
import numpy as np

KILLED = "pong --attack seba --env-steps 400 --max-steps 150 --epsilon 8/255 --budget 0.1"
# More work would add only kilobytes for each job: no frames and no such replay are stored.
LARGE = "audit_scale:Large --victim audit_scale:policy --env-steps 400 --budget 0.04 --episodes 2"


class Large(gym.Env):
    """Name the brighter half of a 480 x 640 frame, ten times."""

    observation_space = gym.spaces.Box(0, 255, (480, 640, 3), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.draw(), {}

    def step(self, action):
        reward, self.steps = float(action == self.side), self.steps + 1
        return self.draw(), reward, self.steps == 10, False, {}

    def draw(self):
        self.side = int(self.np_random.integers(2))
        image = self.np_random.integers(120, 124, (480, 640, 3), np.uint8)
        np.split(image, 2, 1)[self.side][...] += 1
        return image


def policy(image):
    left, right = np.split(image[::8, ::8], 2, 1)
    return int(right.mean() > left.mean())


def start(options, out):
    command = [sys.executable, "-m", "adversarial_gym", "audit", "--out", str(out)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return subprocess.Popen([*command, *options.split()], **quiet)


def findings(options, out):
    assert start(options, out).wait() == 0
    return json.loads((out / "report.json").read_text()) | {"command": None}


def kills(folder):
    def saved():
        return len(list(folder.glob("killed.run/jobs/*/manifest.json")))

    chance = random.Random(0)
    for due in sorted(chance.sample(range(3, 25), 3)):
        process = start(f"{KILLED} --workers 2", folder / "killed")
        while saved() < due and process.poll() is None:
            time.sleep(0.05)
        process.kill()
        assert process.wait() != 0
        print(f"killed with {saved()} jobs saved", flush=True)
    first = min(file.stat().st_mtime for file in folder.glob("killed.run/jobs/*/manifest.json"))
    resumed = findings(f"{KILLED} --workers 2", folder / "killed")
    kept = first in {
        file.stat().st_mtime for file in folder.glob("killed.run/jobs/*/manifest.json")
    }
    equal = resumed == findings(f"{KILLED} --workers 1", folder / "whole")
    print(f"resumed: {kept}; the same findings as one worker that was not killed: {equal}")


def disk(folder):
    process, peak = start(LARGE, folder / "large"), 0
    while process.poll() is None:
        with suppress(FileNotFoundError):
            peak = max(peak, sum(file.stat().st_size for file in folder.rglob("*")))
        time.sleep(0.5)
    print(f"exit status {process.returncode}; at most {peak / 1e6:.0f} MB, the report included")


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        for name in sys.argv[1:] or ["kills", "disk"]:
            {"kills": kills, "disk": disk}[name](Path(temporary))
