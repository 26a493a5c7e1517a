"""Whole jobs with their default settings: `python engine_speed.py [JOB ...]`.

It uses public names only, so it also times another version that is first on `PYTHONPATH`.
`THIRD_PARTY_AGENTS` is the folder of the agents that `third_party.py` describes.
"""

import sys
import time

import third_party

import adversarial_gym as ag


def make_walker():
    return ag.make_dmc("walker", "walk", render_quality="fast")


def make_pong():
    return ag.make_atari("pong")


def pgd():
    start = time.perf_counter()
    result = ag.evaluate(make_walker, third_party.walker, "pgd", max_steps=200)
    rate = sum(result.lengths) / (time.perf_counter() - start)
    return f"{result.mean:.1f} ± {result.std:.1f}, at {rate:.1f} steps a second"


def audit():
    report = ag.audit(make_walker, third_party.walker)
    return f"{report}\n{report.findings['work']}"


def hurried():
    return ag.audit(make_walker, third_party.walker, time_limit=45)


def natural():
    report = ag.audit(make_pong, third_party.pong, threat="natural")
    return f"{report}\n{report.findings['work']}"


def harden():
    return ag.harden(make_pong, third_party.pong).proof


JOBS = {job.__name__: job for job in (pgd, audit, hurried, natural, harden)}

if __name__ == "__main__":
    for name in sys.argv[1:] or JOBS:
        start = time.perf_counter()
        outcome = JOBS[name]()
        print(f"{name}: {time.perf_counter() - start:.0f} s\n{outcome}", flush=True)
