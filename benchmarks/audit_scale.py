"""The audit command under more workers, more episodes and real kills.

python audit_scale.py [workers] [kills] [episodes]
"""

import json
import random
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

MIXED = (
    "--attack seba --attack mad --env-steps 1000 --max-steps 250 --epsilon 2/255 --epsilon 8/255"
)
KILLED = "--attack seba --env-steps 800 --max-steps 150 --epsilon 8/255 --workers 2"
PLAYED = "--attack brightness --max-steps 250 --epsilon 8/255 --workers 1"


def start(options: str, out: Path) -> psutil.Popen:
    command = [sys.executable, "-m", "adversarial_gym", "audit", "pong", "--out", str(out)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return psutil.Popen([*command, *options.split()], **quiet)


def finish(options: str, out: Path) -> tuple[float, float]:
    """Its seconds, and the peak megabytes of all its processes together."""
    begun, process, peak = time.monotonic(), start(options, out), 0
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(each.memory_info().rss for each in family))
        time.sleep(0.5)
    assert process.returncode == 0
    return time.monotonic() - begun, peak / 1e6


def saved_jobs(folder: Path) -> list[Path]:
    return list(folder.glob("killed.run/*/*/manifest.json"))


def results(out: Path) -> dict:
    def untimed(node: dict) -> dict:
        return {key: value for key, value in node.items() if key not in ("seconds", "command")}

    return json.loads((out / "report.json").read_text(), object_hook=untimed)


wanted = sys.argv[1:] or ["workers", "kills", "episodes"]
with TemporaryDirectory() as temporary:
    folder = Path(temporary)
    if "workers" in wanted:
        one, two = (finish(f"{MIXED} --workers {n}", folder / f"by{n}")[0] for n in (1, 2))
        equal = results(folder / "by1") == results(folder / "by2")
        print(f"one worker {one:.0f} s, two {two:.0f} s: {one / two:.2f} times; equal: {equal}")
    if "kills" in wanted:
        chance = random.Random(0)
        for due in sorted(chance.sample(range(1, 19), 3)):  # of 22 jobs
            process = start(KILLED, folder / "killed")
            while len(saved_jobs(folder)) < due and process.poll() is None:
                time.sleep(0.05)
            time.sleep(chance.random())
            process.kill()
            assert process.wait() != 0
            rounds = len(list(folder.glob("killed.run/train/*/run/replay/*")))
            print(f"killed with {len(saved_jobs(folder))} jobs and {rounds} rounds saved")
        for name in ("killed", "whole"):
            finish(KILLED, folder / name)
        print(f"resumed; equal: {results(folder / 'killed') == results(folder / 'whole')}")
    if "episodes" in wanted:
        for episodes in (4, 40):
            out = folder / str(episodes)
            seconds, megabytes = finish(f"{PLAYED} --episodes {episodes}", out)
            found = json.loads((out / "report.json").read_text())
            rows = [found["clean"], found["random"], *found["rows"]]
            played = sum(each["seconds"] for row in rows for each in row["episodes"])
            print(f"{episodes} episodes: {seconds:.0f} s, {played:.0f} in jobs, {megabytes:.0f} MB")
