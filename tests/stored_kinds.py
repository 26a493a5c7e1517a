"""One small call for each kind of file that users store.

`python tests/stored_kinds.py tests/stored/format-N [KIND ...]` writes the fixtures of a new format
version. Each run is interrupted, so the same call has work left to resume. Under `finished/` is
what the whole call gave, and what that release made of it.

What has no public name is imported where it is used, so that moving it breaks only that kind.
"""

import io
import json
import shutil
import sys
from contextlib import chdir, contextmanager, redirect_stdout, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import photo_toys
import torch
from gymnasium.wrappers import FrameStackObservation
from PIL import Image
from toys import Dial, LampReader, Lamps, Slider, lamp_policy, lamp_victim

import adversarial_gym as ag
from adversarial_gym.cli.main import main

RUN = {"run_dir": Path("run"), "progress": False}
REPORTS = ("audit", "camera-audit", "natural-audit")
TINY = (3, 4, 4)  # a student's run folder grows with its image


def run_options():
    from adversarial_gym.learning.loop import RunOptions

    return RunOptions(**RUN)


@contextmanager
def narrow_victims():
    """No setting sizes these networks, and at their own width each run would take megabytes."""
    from adversarial_gym.recipes.networks import DrQNetwork, RainbowNetwork

    with (
        patch.object(DrQNetwork.__init__, "__defaults__", (4,)),
        patch.object(RainbowNetwork.__init__, "__defaults__", (4, torch.nn.Linear)),
    ):
        yield


def seba():
    config = ag.SEBAConfig(rounds=3, generator_width=4)
    ag.train_seba(Lamps, lamp_policy, env_steps=400, config=config, **RUN).save("out")


def adversary(name):
    ag.train_adversary(name, Lamps, lamp_victim(), env_steps=600, **RUN).save("out")


def world_model():
    sizes = {"tokens": 2, "channels": 4, "layers": 1, "width": 8, "context": 2}
    config = ag.WorldModelConfig(**sizes, tokenizer_updates=3, transformer_updates=3)
    ag.train_world_model(Slider, env_steps=100, config=config, **RUN).save("out")


@narrow_victims()
def victim(algorithm):
    from adversarial_gym.recipes.reinforcement.train import train_victim

    settings = {"env_steps": 120, "envs": 2, "round_steps": 20, "random_steps": 40}
    settings |= {"batch_size": 8, "updates_per_step": 0.1, "evaluations": 3}
    discrete = algorithm == "rainbow"
    train_victim(algorithm, lambda: Lamps(discrete), settings, Path("out"), run_options())


def teacher():
    from adversarial_gym.recipes.distillation.teacher import TeacherConfig, train_teacher

    config = TeacherConfig(env_steps=192, envs=2, horizon=32, hidden=8, critic_warmup=0)
    return train_teacher(lambda: Dial(False), config, run_options())


@narrow_victims()
def distillation():
    from adversarial_gym.recipes.distillation.dagger import DaggerConfig
    from adversarial_gym.recipes.distillation.teacher import Teacher
    from adversarial_gym.recipes.distillation.train import distil

    torch.manual_seed(0)
    config = DaggerConfig(rounds=3, updates_per_round=10, critic_updates=5)
    return distil(lambda quality: Dial(True), Teacher(1, 1, 8), config, run_options())[0]


def stacked_lamps():
    return FrameStackObservation(Lamps(length=4, shape=(16, 16)), 3)


class NewestLampReader(LampReader):
    def forward(self, pixels):
        return super().forward(pixels[:, -1:])


def saved_audit(make_env, agent, **options):
    report = ag.audit(make_env, agent, episodes=2, workers=0, **options, **RUN)
    report.save("out")
    return report


def audit():
    return saved_audit(lambda: Lamps(length=4), lamp_victim(), attacks=["pgd"], epsilons=[8 / 255])


def camera_audit():
    agent = ag.victim_from_module(NewestLampReader(), "q-values")
    options = {"threat": "camera", "attacks": ["pgd"], "epsilons": [2 / 255, 8 / 255]}
    return saved_audit(stacked_lamps, agent, **options)


def natural_audit():
    factors = {"exposure": [0.7], "delay": [1]}
    return saved_audit(lambda: Lamps(length=4), lamp_policy, threat="natural", factors=factors)


def hardening(shape=TINY, **more):
    options = {"env_steps": 300, "samples_per_step": 1, "episodes": 2, "max_steps": 4}
    ag.harden(lambda: Lamps(shape=shape), lamp_policy, **options, **more, **RUN).save("out")


def comparison():
    ag.compare({"one": audit(), "other": "out"}).save("out")


def command(*arguments):
    with redirect_stdout(io.StringIO()) as printed:
        if status := main([*arguments, "--json"]):
            raise KeyboardInterrupt(f"exit status {status}")
    return json.loads(printed.getvalue())


def edits(*more):
    if not Path("photos").exists():
        photo_toys.write_photos(Path("photos"), "0/a.png", "0/b.png", "0/c.png", "1/d.png")
    roles = "classifier=photo_toys:fooled_by_any_edit editor=photo_toys:stamp"
    roles += " proposer=photo_toys:fog_for_all verifier=photo_toys:accept"
    roles = (f"--{role}" for role in roles.split())
    return command("edit", "photos", "--size=16", "--out=out", *more, *roles)


def fooled_by_a_clear_change(photo):
    """Class 0, until the photo lies six levels from every original."""
    originals = (np.array(Image.open(file), float) for file in Path("photos").rglob("*.png"))
    return [6, min(np.abs(photo - each).mean() for each in originals)]


def rain_at_dusk(brief):
    """A phrase of format 1."""
    return "add heavy rain at dusk"


def on_sand(brief):
    return "show it in front of sand"


def procedural_edits(*more, names=("camera", "coffee")):
    """On scikit-image's CC0 samples."""
    from skimage import data

    if not Path("photos").exists():
        Path("photos/0").mkdir(parents=True)
        for name in names:
            photo = Image.fromarray(getattr(data, name)()).convert("RGB")
            photo.resize((64, 64)).save(f"photos/0/{name}.png")
    options = "--size=64 --out=out --max-queries=8 --editor=procedural"
    classifier = "--classifier=stored_kinds:fooled_by_a_clear_change"
    return command("edit", "photos", classifier, *options.split(), *more)


def painted_edits():
    return procedural_edits("--proposer=stored_kinds:rain_at_dusk", "--verifier=photo_toys:accept")


def backdrop_edits():
    """The cat gives the sand."""
    roles = "--proposer=stored_kinds:on_sand", "--verifier=photo_toys:accept"
    return procedural_edits(*roles, names=("camera", "cat"))


KINDS = {
    "seba": seba,
    "optimal": lambda: adversary("optimal"),
    "pa-ad": lambda: adversary("pa-ad"),
    "world-model": world_model,
    "rainbow": lambda: victim("rainbow"),
    "drq-sac": lambda: victim("drq-sac"),
    "teacher": teacher,
    "distillation": distillation,
    "audit": audit,
    "camera-audit": camera_audit,
    "natural-audit": natural_audit,
    "hardening": hardening,
    "student": lambda: hardening((3, 14, 14), network="deep"),
    "comparison": comparison,
    "edits": edits,
    "procedural-edits": procedural_edits,
    "painted-edits": painted_edits,
    "backdrop-edits": backdrop_edits,
}
ONLY_FINISHED = ("camera-audit", "student", "comparison", "painted-edits", "backdrop-edits")


def observe(kind, folder):
    """What a finished checkpoint does, as a list of numbers."""
    if kind == "world-model":
        env = ag.WorldModelEnv(folder)
        return [*env.reset(seed=0)[0].ravel().tolist(), *env.step(2)[0].ravel().tolist()]
    env = Lamps(discrete=kind != "drq-sac")
    if kind in ("hardening", "student"):
        env = Lamps(shape=TINY if kind == "hardening" else (3, 14, 14))
    if kind in ("rainbow", "drq-sac", "hardening", "student"):
        frame = torch.tensor(env.reset(seed=0)[0])[None].float()
        return ag.load_victim(folder).network(frame)[0].tolist()
    attacked = ag.AdversarialObservationWrapper(env, folder, victim=lamp_victim())
    return attacked.reset(seed=0)[0].ravel().tolist()


def gates(report):
    """Each question that the gate is asked, with its answer."""
    limits = [{"epsilon": levels / 255} for levels in (1, 2, 8, 16)]
    if report.findings["threat"] == "natural":
        limits = [{"exposure": 0.7}, {"exposure": 0.5}, {"delay": 1}]
    return [
        {"least": least, "within": within, "passes": report.passes(least, **within)}
        for least in (0, 1, 4, 5)
        for within in ({}, *limits)
    ]


def interrupted(kind):
    """After the first round or two, or a few jobs, have been saved."""
    from adversarial_gym.runtime.run_directory import RunDirectory

    owner, name, last = RunDirectory, "log", 2 if kind == "seba" else 1
    if kind in REPORTS:
        owner, name = Lamps, "reset"
    if kind.endswith("edits"):
        owner, name, last = RunDirectory, "save", 2 if kind == "edits" else 1
    original, calls = getattr(owner, name), []

    def stop_at_last(*arguments, **options):
        calls.append(original(*arguments, **options))
        jobs = list(Path("run/jobs").rglob("manifest.json"))
        if len(jobs) >= 4 if kind in REPORTS else len(calls) == last:
            raise KeyboardInterrupt
        return calls[-1]

    return patch.object(owner, name, stop_at_last)


def write_fixtures(home, kinds):
    for kind in kinds:
        with TemporaryDirectory() as folder, chdir(folder):
            if kind not in ONLY_FINISHED:
                with interrupted(kind), suppress(KeyboardInterrupt):
                    KINDS[kind]()
            Path("finished").mkdir()
            with chdir("finished"):
                result = KINDS[kind]()
                shutil.rmtree("run", ignore_errors=True)
                if Path("out/manifest.json").exists():
                    Path("observed.json").write_text(json.dumps(observe(kind, Path("out"))))
                if kind in REPORTS:
                    Path("gates.json").write_text(json.dumps(gates(result)))
                if kind in (*REPORTS, "comparison"):
                    main(["export", "out", "table.csv"])
            shutil.make_archive(str(home / kind), "zip")


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]).resolve(), sys.argv[2:] or KINDS)
