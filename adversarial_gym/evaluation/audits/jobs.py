"""One job of an audit, as a worker runs it. It saves its own result."""

import math
import time
import warnings
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from adversarial_gym.agents.seba.config import SEBAConfig
from adversarial_gym.attacks.trained import TrainedAttack
from adversarial_gym.core.checkpoint import (
    is_checkpoint,
    load_checkpoint,
    read_manifest,
    save_checkpoint,
)
from adversarial_gym.core.env_factory import build_env, cut_short
from adversarial_gym.core.errors import AttackWarning
from adversarial_gym.core.layout import ImageLayout
from adversarial_gym.core.victim import Victim
from adversarial_gym.evaluation import image_metrics
from adversarial_gym.evaluation.audits.plan import CLEAN, RANDOM, Job, Plan
from adversarial_gym.evaluation.episodes import evaluate
from adversarial_gym.evaluation.frames import FrameRecorder

KIND = "audit-job"
_FRAMES_IN_A_ROW, _FRAMES_MEASURED, _OPENING_STEPS = 256, 16, 60
Outcome = tuple[dict[str, Any], dict[str, Tensor]]


@dataclass(frozen=True)
class Context:
    make_env: Callable[[], gym.Env]
    victim: Victim
    plan: Plan
    folder: Path
    device: str

    def is_saved(self, job: Job) -> bool:
        return is_checkpoint(self.folder / job.name)

    def result(self, job: Job) -> dict[str, Any]:
        return read_manifest(self.folder / job.name, KIND)["result"]

    def frames(self, job: Job, which: str) -> np.ndarray:
        return load_checkpoint(self.folder / job.name, KIND)[1][which].numpy()

    def run(self, job: Job) -> None:
        work = {"train": self._train, "play": self._play, "fid": self._fid}[job.kind]
        start = time.monotonic()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", AttackWarning)
            result, tensors = work(job)
        doubts = {str(each.message) for each in caught if each.category is AttackWarning}
        self.save(job, result, tensors, time.monotonic() - start, sorted(doubts))

    def save(
        self,
        job: Job,
        result: dict[str, Any],
        tensors: dict[str, Tensor],
        seconds: float,
        doubts: list[str],
    ) -> None:
        result = {**result, "seconds": seconds, "warnings": doubts}
        save_checkpoint(self.folder / job.name, KIND, {"result": result}, tensors)

    def keep(self, job: Job, attack: TrainedAttack) -> Outcome:
        attack.save(self.folder / job.name / "attack")
        return dict(attack.training["spent"]), {}

    def _train(self, job: Job) -> Outcome:
        # torchrl takes seconds to import, which a worker that only plays is spared.
        from adversarial_gym.agents.adversaries.train import train_adversary
        from adversarial_gym.agents.seba.train import train_seba

        plan = self.plan
        train: Callable[..., Any] = partial(train_adversary, job.attack)
        if job.attack == "seba":
            # One generator for every ε is asked only to be strong: hiding would shrink it.
            shared = SEBAConfig(
                discriminator=False, weakest=plan.epsilons[0] / job.epsilon, rounds=10
            )
            train = partial(train_seba, config=None if plan.trains_at_each_epsilon else shared)
        attack = train(
            cut_short(self.make_env, plan.max_steps),
            self.victim,
            epsilon=job.epsilon,
            env_steps=plan.env_steps,
            seed=job.seed,
            run_dir=self.folder / job.name / "run",
            count_lost_work=False,
            progress=False,
            **self._placement,
        )
        return self.keep(job, attack)

    def _play(self, job: Job) -> Outcome:
        plan, built = self.plan, build_env(self.make_env)
        with closing(built):
            layout = ImageLayout(built.observation_space, plan.layout, plan.key)
            kept = math.ceil(_FRAMES_IN_A_ROW / len(plan.cells(job.attack)))
            opening = _OPENING_STEPS if job.seed == plan.seed else 1
            frames = FrameRecorder(layout, opening, max(kept, _FRAMES_MEASURED))
            built.action_space.seed(job.seed)
            policy = (
                (lambda _: built.action_space.sample()) if job.attack == RANDOM else self.victim
            )
            options = {"seed": job.seed, "max_steps": plan.max_steps, **self._attack_options(job)}
            found = evaluate(lambda: built, policy, episodes=1, watch=frames, **options)
        pairs = frames.pairs()
        result = {
            **{"seed": job.seed, "return": found.mean, "length": found.lengths[0]},
            **{"linf": found.linf, "queries_per_step": found.queries_per_step},
            "squared_error": image_metrics.squared_error(*pairs),
            "ssim": image_metrics.ssim(*pairs[:, :_FRAMES_MEASURED]),
        }
        stored = {"sample": pairs[:, :kept], "opening": np.stack(frames.opening)}
        return result, {name: torch.from_numpy(array) for name, array in stored.items()}

    def _fid(self, job: Job) -> Outcome:
        cells = self.plan.cells(job.attack, job.epsilon)[:_FRAMES_IN_A_ROW]
        pairs = np.concatenate([self.frames(cell, "sample") for cell in cells], 1)
        clean, seen = pairs[:, :_FRAMES_IN_A_ROW]
        distance = image_metrics.fid(clean, seen, image_metrics.inception_features(self.device))
        return {"value": distance, "frames": len(clean), "model": image_metrics.INCEPTION}, {}

    def _attack_options(self, job: Job) -> dict[str, Any]:
        if job.attack in (CLEAN, RANDOM):
            return {}
        training = self.plan.training(job.attack, job.epsilon)
        attack = job.attack if training is None else self.folder / training.name / "attack"
        return {"attack": attack, "epsilon": job.epsilon, **self._placement}

    @property
    def _placement(self) -> dict[str, Any]:
        return {"layout": self.plan.layout, "key": self.plan.key, "device": self.device}
