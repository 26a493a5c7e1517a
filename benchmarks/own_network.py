"""Hardens a third-party agent as its own network, and plays it beside the original.

    python own_network.py walker 4 OUT --env-steps 8000 --samples-per-step 6

The episodes start from seed 100. With `--skip-proof`, they are all that is played after training.
"""

import argparse
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import third_party
from no_proof import unproven

import adversarial_gym as ag

ENVS = {
    "walker": partial(ag.make_dmc, "walker", "walk", render_quality="fast"),
    "pong": partial(ag.make_atari, "pong"),
}
FIRST_SEED = 100


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agent", choices=ENVS)
    parser.add_argument("strength", help="ε in 255ths, or a patch's area such as 2%%")
    parser.add_argument("out", type=Path)
    parser.add_argument("--env-steps", type=int)
    parser.add_argument("--samples-per-step", type=int)
    parser.add_argument("--episodes", type=int, default=3)
    parser.add_argument("--queries", type=int, default=10)
    parser.add_argument("--max-steps", type=int, help="of the episodes after training")
    parser.add_argument("--objectives", nargs="*", default=["change", "hold"])
    parser.add_argument("--smooth", action="store_true", help="PGD's gradients, for those")
    parser.add_argument("--skip-proof", action="store_true")
    parser.add_argument(
        "--audit", action="store_true", help="the result, at that ε or up to that area"
    )
    args = parser.parse_args()
    make_env, agent = ENVS[args.agent], getattr(third_party, args.agent)
    if args.strength.endswith("%"):
        area, args.objectives = float(args.strength[:-1]) / 100, []
        threat = {"threat": "patch", "area": area}
        audited = {"threat": "patch", "areas": [area / 2, area]}
    else:
        epsilon = int(args.strength) / 255
        threat, audited = {"epsilon": epsilon}, {"epsilons": [epsilon]}
    sizes = {"env_steps": args.env_steps, "samples_per_step": args.samples_per_step, "workers": 0}
    began = time.process_time()
    with unproven() if args.skip_proof else nullcontext():
        robust = ag.harden(
            make_env, agent, network="own", run_dir=f"{args.out}.run", **threat, **sizes
        )
    print(f"{time.process_time() - began:.0f} s of CPU: {robust.training}", flush=True)
    robust.save(args.out)
    options = {"episodes": args.episodes, "seed": FIRST_SEED, "max_steps": args.max_steps}
    play = partial(ag.evaluate, make_env, workers=0, **options)
    for name, victim in (("hardened", robust), ("original", agent)):
        print(f"{name}, clean: {play(victim).returns}", flush=True)
        for aim in args.objectives[: None if victim is robust else 1]:
            pgd = {"queries": args.queries, "objective": aim, "smooth": args.smooth}
            attacked = play(victim, "pgd", epsilon=epsilon, **pgd)
            print(f"{name}, pgd={aim}: {attacked.returns}", flush=True)
    if args.audit:
        print(ag.audit(make_env, robust, seed=FIRST_SEED, workers=0, **audited))


if __name__ == "__main__":
    main()
