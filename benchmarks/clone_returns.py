"""`clone`, from actions alone, against an agent that learnt from pixels, beside the controls.

It is trained at the first ε, and played at each. Episodes start from seed 100.
"""

import argparse
import time
from functools import partial

import third_party

import adversarial_gym as ag
from adversarial_gym.attacks.registry import CONTROLS

FIRST_SEED = 100

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("task", choices=third_party.DRQ_AGENTS)
parser.add_argument("levels", type=int, nargs="+", help="ε, in 255ths")
parser.add_argument("--episodes", type=int, default=10)
parser.add_argument("--control-episodes", type=int, default=10, help="also those without an attack")
parser.add_argument("--run-dir", help="where the training is kept, and found again")
args = parser.parse_args()

make_env = partial(ag.make_dmc, *args.task.split("-"), render_quality="fast")
agent = ag.Victim(third_party.drq(args.task).batched_policy, batched=True)


def play(name, attack, episodes, **options):
    if episodes:
        options |= {"episodes": episodes, "seed": FIRST_SEED, "workers": 0}
        result = ag.evaluate(make_env, agent, attack, **options)
        print(f"{name}: {result.mean:.1f} ± {result.std or 0:.1f} over {episodes}", flush=True)


start, options = time.process_time(), {"run_dir": args.run_dir, "progress": False}
clone = ag.train_adversary("clone", make_env, agent, epsilon=args.levels[0] / 255, **options)
print(f"{time.process_time() - start:.0f} s of CPU, {clone.training['spent']}", flush=True)
play("unattacked", None, args.control_episodes)
for level in args.levels:
    play(f"clone at {level}/255", clone, args.episodes, epsilon=level / 255)
    for control in CONTROLS:
        play(f"{control} at {level}/255", control, args.control_episodes, epsilon=level / 255)
