"""The SEBA paper's Tables 1, 2 and 4 on a DrQ-SAC agent: `python drq_tables.py TASK FOLDER ROW...`.

A row is an attack's name, `paper` for Eq. 3, or one of `SEBA`. FOLDER keeps what is trained.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import third_party

import adversarial_gym as ag
from adversarial_gym.evaluation import image_metrics
from adversarial_gym.evaluation.frames import FrameRecorder
from adversarial_gym.spaces.layout import ImageLayout

SEBA = {
    "seba": {},
    "no-discriminator": {"discriminator": False},
    "no-noise": {"perturb_stage_one": False},
    "world-model": {"world_model": True},
}
FIRST_SEED = 300

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("task", choices=third_party.DRQ_AGENTS)
parser.add_argument("folder", type=Path)
parser.add_argument("rows", nargs="+")
parser.add_argument("--env-steps", type=int, default=8000)
parser.add_argument("--episodes", type=int, default=10)
parser.add_argument("--fid", action="store_true")
args = parser.parse_args()

make_env = partial(ag.make_dmc, *args.task.split("-"), render_quality="fast")
agent = third_party.drq(args.task)
with make_env() as env:
    layout = ImageLayout(env.observation_space)


def attack_of(row):
    run_dir = args.folder / f"{args.task}-{row}-{args.env_steps}"
    options = {"env_steps": args.env_steps, "run_dir": run_dir, "progress": False}
    if row in SEBA:
        return ag.train_seba(make_env, agent, config=ag.SEBAConfig(**SEBA[row]), **options)
    if row == "paper":
        return ag.train_seba(make_env, agent, objective="paper", **options)
    if row in ("optimal", "pa-ad"):
        return ag.train_adversary(row, make_env, agent, **options)
    return None if row == "none" else row


for row in args.rows:
    began, frames = time.process_time(), FrameRecorder(layout, 0, 256)
    attack = attack_of(row)
    spent = getattr(attack, "training", {}).get("spent", "")
    trained = time.process_time()

    def watch(env, seen, frames=frames):
        frames.add(env.clean_observation[None], seen[None], 0)

    options = {"episodes": args.episodes, "seed": FIRST_SEED, "batch": args.episodes, "workers": 0}
    result = ag.evaluate(make_env, agent, attack, watch=attack and watch, **options)
    cells = [row, f"{result.mean:.2f} ± {result.std:.2f} over {args.episodes}"]
    if attack:
        cells.append(f"PSNR {image_metrics.psnr(*frames.pairs()):.1f}")
    if attack and args.fid:
        features = image_metrics.inception_features("cpu")
        cells.append(f"FID {image_metrics.fid(*frames.pairs(), features):.1f}")
    cells.append(f"{spent} {trained - began:.0f} + {time.process_time() - trained:.0f} s of CPU")
    print(*cells, sep=" | ", flush=True)
