"""One small call for each kind of file that users store.

`python tests/stored_kinds.py tests/stored/format-N` writes the fixtures of a new format version.
Each run is interrupted, so the same call has work left to resume.
"""

import io
import json
import shutil
import sys
from contextlib import chdir, contextmanager, redirect_stdout, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import photo_toys
import torch
from toys import Dial, Lamps, Slider, lamp_policy, lamp_victim

import adversarial_gym as ag
from adversarial_gym.cli.main import main
from adversarial_gym.learning.loop import RunOptions
from adversarial_gym.runtime.run_directory import RunDirectory
from adversarial_gym.victims.distillation.dagger import DaggerConfig
from adversarial_gym.victims.distillation.teacher import Teacher, TeacherConfig, train_teacher
from adversarial_gym.victims.distillation.train import distil
from adversarial_gym.victims.networks import DrQNetwork, RainbowNetwork
from adversarial_gym.victims.reinforcement.train import train_victim

RUN = {"run_dir": Path("run"), "progress": False}
OPTIONS = RunOptions(**RUN)


@contextmanager
def narrow_victims():
    """No setting sizes these networks, and at their own width each run would take megabytes."""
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
    settings = {"env_steps": 120, "envs": 2, "round_steps": 20, "random_steps": 40}
    settings |= {"batch_size": 8, "updates_per_step": 0.1, "evaluations": 3}
    discrete = algorithm == "rainbow"
    train_victim(algorithm, lambda: Lamps(discrete), settings, Path("out"), OPTIONS)


def teacher():
    config = TeacherConfig(env_steps=192, envs=2, horizon=32, hidden=8, critic_warmup=0)
    return train_teacher(lambda: Dial(False), config, OPTIONS)


@narrow_victims()
def distillation():
    torch.manual_seed(0)
    config = DaggerConfig(rounds=3, updates_per_round=10, critic_updates=5)
    return distil(lambda quality: Dial(True), Teacher(1, 1, 8), config, OPTIONS)[0]


def audit():
    options = {"attacks": ["pgd"], "epsilons": [8 / 255], "episodes": 2, "workers": 0}
    report = ag.audit(lambda: Lamps(length=4), lamp_victim(), **options, **RUN)
    report.save("out")
    return report


def hardening():
    options = {"env_steps": 300, "samples_per_step": 1, "episodes": 2, "max_steps": 4}
    ag.harden(Lamps, lamp_policy, **options, **RUN).save("out")


def comparison():
    ag.compare({"one": audit(), "other": "out"}).save("out")


def edits(*more):
    if not Path("photos").exists():
        photo_toys.write_photos(Path("photos"), "0/a.png", "0/b.png", "0/c.png", "1/d.png")
    roles = "classifier=photo_toys:fooled_by_any_edit editor=photo_toys:stamp"
    roles += " proposer=photo_toys:fog_for_all verifier=photo_toys:accept"
    command = ["edit", "photos", "--size=16", "--json", "--out=out", *more]
    with redirect_stdout(io.StringIO()) as printed:
        if main([*command, *(f"--{role}" for role in roles.split())]):
            raise KeyboardInterrupt
    return json.loads(printed.getvalue())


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
    "hardening": hardening,
    "comparison": comparison,
    "edits": edits,
}


def observe(kind, folder):
    """What a finished checkpoint does, as a list of numbers."""
    if kind == "world-model":
        env = ag.WorldModelEnv(folder)
        return [*env.reset(seed=0)[0].ravel().tolist(), *env.step(2)[0].ravel().tolist()]
    env = Lamps(discrete=kind != "drq-sac")
    if kind in ("rainbow", "drq-sac", "hardening"):
        frame = torch.tensor(env.reset(seed=0)[0])[None].float()
        return ag.load_victim(folder).network(frame)[0].tolist()
    attacked = ag.AdversarialObservationWrapper(env, folder, victim=lamp_victim())
    return attacked.reset(seed=0)[0].ravel().tolist()


def interrupted(kind):
    """After the first round or two have been saved."""
    owner, name, last = RunDirectory, "log", 2 if kind == "seba" else 1
    if kind == "audit":
        owner, name, last = Lamps, "reset", 26
    if kind == "edits":
        owner, name, last = RunDirectory, "save", 2
    original, calls = getattr(owner, name), []

    def stop_at_last(*arguments, **options):
        calls.append(original(*arguments, **options))
        if len(calls) == last:
            raise KeyboardInterrupt
        return calls[-1]

    return patch.object(owner, name, stop_at_last)


def write_fixtures(home):
    for kind, call in KINDS.items():
        with TemporaryDirectory() as folder, chdir(folder):
            with interrupted(kind), suppress(KeyboardInterrupt):
                call()
            Path("finished").mkdir()
            with chdir("finished"):
                call()
                shutil.rmtree("run", ignore_errors=True)
                if Path("out/manifest.json").exists():
                    Path("observed.json").write_text(json.dumps(observe(kind, Path("out"))))
            shutil.make_archive(str(home / kind), "zip")


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]).resolve())
