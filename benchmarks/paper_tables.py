"""The SEBA paper's Tables 1 to 4: `python paper_tables.py TASK FOLDER ROW...`.

A row is `none`, `random`, an attack's name, `paper` for Eq. 3, one of `SEBA`, or `shipped` for the
task's shipped generator. FOLDER keeps what is trained.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import third_party

import adversarial_gym as ag
from adversarial_gym.envs.registration import CLEAN_IDS
from adversarial_gym.evaluation import image_metrics
from adversarial_gym.evaluation.frames import FrameRecorder
from adversarial_gym.evaluation.statistics import summarise
from adversarial_gym.playing.conditions import AT_RANDOM
from adversarial_gym.playing.engine import Request
from adversarial_gym.playing.entrance import open_engine
from adversarial_gym.spaces.layout import ImageLayout

SEBA = {
    "seba": {},
    "no-discriminator": {"discriminator": False},
    "no-noise": {"perturb_stage_one": False},
    "world-model": {"world_model": True},
}
FIRST_SEED = 300

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("task")
parser.add_argument("folder", type=Path)
parser.add_argument("rows", nargs="+")
parser.add_argument("--env-steps", type=int, default=8000)
parser.add_argument("--episodes", type=int, default=10)
parser.add_argument("--fid", action="store_true")
parser.add_argument("--victim", help="a shipped one, in place of the third-party DrQ agent")
parser.add_argument("--levels", type=int, default=8, help="ε, in 255ths")
args = parser.parse_args()

if args.victim:
    make_env, agent = partial(gym.make, CLEAN_IDS[args.task]), ag.load_victim(args.victim)
else:
    make_env = partial(ag.make_dmc, *args.task.split("-"), render_quality="fast")
    agent = third_party.drq(args.task)
with make_env() as env:
    layout = ImageLayout(env.observation_space)


def attack_of(row):
    run_dir = args.folder / f"{args.task}-{row}-{args.env_steps}"
    options = {"env_steps": args.env_steps, "run_dir": run_dir, "progress": False}
    options["epsilon"] = args.levels / 255
    if row in SEBA:
        return ag.train_seba(make_env, agent, config=ag.SEBAConfig(**SEBA[row]), **options)
    if row == "paper":
        return ag.train_seba(make_env, agent, objective="paper", **options)
    if row in ("optimal", "pa-ad"):
        return ag.train_adversary(row, make_env, agent, **options)
    return {"none": None, "shipped": args.task}.get(row, row)


def play_at_random():
    seeds = range(FIRST_SEED, FIRST_SEED + args.episodes)
    with open_engine(make_env, agent) as engine:
        played = engine.play([Request(AT_RANDOM, seed) for seed in seeds])
    found = summarise([each.total for each in played])
    print(f"random | {found['mean']:.2f} ± {found['std']:.2f} over {args.episodes}", flush=True)


for row in args.rows:
    if row == "random":
        play_at_random()
        continue
    began, frames = time.process_time(), FrameRecorder(layout, 0, 256)
    attack = attack_of(row)
    spent = getattr(attack, "training", {}).get("spent", "")
    trained = time.process_time()

    def watch(env, seen, frames=frames):
        frames.add(env.clean_observation[None], seen[None], 0)

    options = {"episodes": args.episodes, "seed": FIRST_SEED, "batch": args.episodes, "workers": 0}
    if attack:
        options["epsilon"] = args.levels / 255
    result = ag.evaluate(make_env, agent, attack, watch=attack and watch, **options)
    cells = [row, f"{result.mean:.2f} ± {result.std:.2f} over {args.episodes}"]
    if attack:
        cells.append(f"PSNR {image_metrics.psnr(*frames.pairs()):.1f}")
    if attack and args.fid:
        features = image_metrics.inception_features("cpu")
        cells.append(f"FID {image_metrics.fid(*frames.pairs(), features):.1f}")
    cells.append(f"{spent} {trained - began:.0f} + {time.process_time() - trained:.0f} s of CPU")
    print(*cells, sep=" | ", flush=True)
