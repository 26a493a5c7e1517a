"""How often the audit is wrong, on generated tasks whose worst case is known.

    python verdict_errors.py [TASKS] [FIRST_SEED] [ATTACK ...]

It counts the white-box bracket and one gate for each. With no attack named, the audit is the
default one, most of whose time on these tasks goes to the black-box bracket. Seeds below 2,000 were
used in development.
"""

import sys
import time
from collections import Counter
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from known_answers import Task, check

WRONG = ("false break", "false survival", "false pass")

if __name__ == "__main__":
    count, first = [*map(int, sys.argv[1:3]), *(400, 2_000)[len(sys.argv) - 1 :]]
    totals = Counter()
    torch.set_num_threads(1)
    for seed in range(first, first + count):
        began = time.process_time()
        report, found = check(seed, attacks=sys.argv[3:] or None)
        totals.update({name: int(value) for name, value in found.items()})
        faults = [name for name in WRONG if found[name]]
        faults += ["undecided"] * (found["clear"] and not found["clear and decided"])
        faults += ["not passed"] * (found["should pass"] and not found["should pass, and does"])
        note = f" {faults} {Task.draw(seed)}" if faults else ""
        print(f"{seed}: {time.process_time() - began:.1f} s{note}", flush=True)
        if (done := seed - first + 1) % 10 == 0 or done == count:
            print(f"Of {done} tasks: {dict(totals)}", flush=True)
