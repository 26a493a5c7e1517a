"""The patch and timed audits on toys whose answers are known: `python room_errors.py [AUDITS]`.

Each audit of the agent that ignores its patch has seeds of its own.
"""

import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from room_toys import Gates, Signs, actions_only, gate_victim, sign_victim

import adversarial_gym as ag
from adversarial_gym.threats.patch import Patch, Surface

FIRST_SEED = 9_000
audit = partial(ag.audit, workers=0, progress=False, seed=FIRST_SEED)


def ends(report, access):
    return "survives {survives}, breaks at {breaks_at}".format(**report.findings[access])


for pixels in (3, 7, 14, 30):  # that outweigh the cue
    sides = map(Surface((), 32, 32, 3).sides, Patch.usual)
    truth = next(x for x, (a, b) in zip(Patch.usual, sides, strict=True) if a * b > pixels)
    report = audit(Signs, sign_victim(pixels), threat="patch")
    print(
        f"An area of {truth}:", *(ends(report, x) for x in ("white_box", "black_box")), sep="\n  "
    )
for gates, truth in ((2, 0.05), (4, 0.05), (8, 0.1)):  # missing over a quarter of them breaks it
    report = audit(partial(Gates, gates), gate_victim(), threat="timed", attacks=["pgd"])
    print(f"A share of {truth}: {ends(report, 'white_box')}", flush=True)
count, broken = int([*sys.argv, 100][1]), 0
for number in range(1, count + 1):
    options = {"threat": "patch", "areas": [0.02], "seed": FIRST_SEED + 1_000 * number}
    report = audit(partial(Signs, noise=1.0), actions_only(sign_victim(1e9)), **options)
    broken += report.findings["black_box"]["breaks_at"] is not None
print(f"The agent that ignores the place was broken in {broken} of {count} audits.")
