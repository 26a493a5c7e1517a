"""Hardens the ACT of `lerobot_policies.py` against what an audit finds, as its own network.

    python lerobot_hardening.py FOLDER OUT natural|observation

The audit has three minutes. The result is played from its saved folder, on seeds from 100.
"""

import sys
import time
from functools import partial

from lerobot.policies.factory import get_policy_class
from lerobot_policies import CoffeeButton
from no_proof import unproven

import adversarial_gym as ag

ENV_STEPS, SAMPLES_PER_STEP = 12_000, 2
AUDITS = {
    "natural": {"factors": {"exposure": [0.7, 0.4], "contrast": [0.7, 0.4], "blur": [1, 2]}},
    "observation": {"attacks": [("pgd", {"queries": 5})]},
}
folder, out, threat = sys.argv[1:]
audit = partial(ag.audit, threat=threat, time_limit=180, workers=0, progress=False)
print(report := audit(CoffeeButton, folder, **AUDITS[threat]), flush=True)

began, sizes = time.process_time(), {"env_steps": ENV_STEPS, "samples_per_step": SAMPLES_PER_STEP}
with unproven():
    robust = ag.harden(CoffeeButton, folder, network="own", threat=report, workers=0, **sizes)
print(f"{time.process_time() - began:.0f} s of CPU: {robust.training}", flush=True)
robust.save(out)
get_policy_class("act").from_pretrained(out)

settings, play = robust.training["settings"], partial(ag.evaluate, episodes=20, seed=100, workers=0)
for name, agent in (("hardened", out), ("original", folder)):
    print(name, "clean", play(CoffeeButton, agent).success_rate, flush=True)
    for change in settings["changes"] or ():
        changed = partial(lambda x: ag.NaturalShiftWrapper(CoffeeButton(), **x), change)
        print(name, change, play(changed, agent).success_rate, flush=True)
    for aim in ("change", "hold") if settings["epsilon"] else ():
        found = play(CoffeeButton, agent, "pgd", epsilon=settings["epsilon"], objective=aim)
        print(name, f"pgd={aim}", found.success_rate, flush=True)
