"""A patch against each DrQ agent, beside its controls, and after it has been disturbed.

    python patches.py [actions|gradients] [AREA] [EPISODES] [TASK ...]

The agents are those of `third_party.py`. Disturbed means moved by a pixel down and right, and seen
at 0.8 exposure through a blur of half a pixel.
"""

import sys
import time
from functools import partial

import third_party
import torch

import adversarial_gym as ag
from adversarial_gym.attacks.patch import PATCH_CONTROLS, PatchAttack

FIRST_SEED = 7_000
DISTURBANCE = {"exposure": 0.8, "blur": 0.5}


def disturbed(make_env, patch):
    env = make_env()
    if patch is not None:
        place = patch.place
        down = 1 if place.top + place.height < place.surface.height else -1
        right = 1 if place.left + place.width < place.surface.width else -1
        moved = place._replace(top=place.top + down, left=place.left + right)
        env = ag.AdversarialObservationWrapper(env, PatchAttack(patch.picture, moved, patch.area))
    return ag.NaturalShiftWrapper(env, **DISTURBANCE)


if __name__ == "__main__":
    access, area, episodes = [*sys.argv[1:4], *("actions", 0.02, 10)[len(sys.argv) - 1 :]]
    torch.set_num_threads(1)
    for task in sys.argv[4:] or third_party.DRQ_AGENTS:
        make_env = partial(ag.make_dmc, *task.split("-"), render_quality="fast")
        victim = third_party.drq(task)
        if access == "actions":
            victim = ag.Victim(victim.batched_policy, batched=True)
        began = time.process_time()
        patch = ag.train_patch(make_env, victim, float(area), progress=False)
        print(task, patch, f"{time.process_time() - began:.0f} s", patch.training, flush=True)
        rows = {"clean": (make_env, None), "patch": (make_env, patch)}
        rows |= {name: (make_env, patch.control(name)) for name in PATCH_CONTROLS}
        rows["disturbed, no patch"] = partial(disturbed, make_env, None), None
        rows["disturbed patch"] = partial(disturbed, make_env, patch), None
        for name, (env, attack) in rows.items() if int(episodes) else ():
            options = {"episodes": int(episodes), "seed": FIRST_SEED, "workers": 0}
            found = ag.evaluate(env, victim, attack, **options)
            print(f"  {name}: {found.mean:.0f} ± {found.std:.0f}", flush=True)
