"""One job of an audit, as a worker runs it. It saves its own result."""

import math
import time
import warnings
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from adversarial_gym.adversaries.seba.config import SEBAConfig
from adversarial_gym.attacks.trained import TrainedAttack
from adversarial_gym.auditing.plan import CLEAN, RANDOM, Job, Plan
from adversarial_gym.core.layout import ImageLayout
from adversarial_gym.core.rollout import Testbed, cut_short
from adversarial_gym.core.victim import Victim
from adversarial_gym.evaluation import image_metrics
from adversarial_gym.evaluation.episodes import Episode, Match, queries_per_step
from adversarial_gym.evaluation.frames import FrameRecorder
from adversarial_gym.runtime.errors import AttackWarning
from adversarial_gym.runtime.stored_files import (
    is_checkpoint,
    load_checkpoint,
    read_manifest,
    save_checkpoint,
)
from adversarial_gym.wrappers.resolve import AttackLike

KIND = "audit-job"
_FRAMES_IN_A_ROW, _FRAMES_MEASURED, _OPENING_STEPS = 256, 16, 60
Outcome = tuple[dict[str, Any], dict[str, Tensor]]
Outcomes = dict[Job, Outcome]


@dataclass(frozen=True)
class Context:
    testbed: Testbed
    image: ImageLayout
    action_space: gym.Space
    plan: Plan
    folder: Path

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
            outcomes = work(job)
        doubts = {str(each.message) for each in caught if each.category is AttackWarning}
        self._save(outcomes, time.monotonic() - start, sorted(doubts))

    def adopt(self, job: Job, attack: TrainedAttack) -> None:
        """Store an attack that was trained beforehand as this training's result."""
        self._save(self._keep(job, attack), 0.0, [])

    def _save(self, outcomes: Outcomes, seconds: float, doubts: list[str]) -> None:
        # The job's own comes last, because it marks the whole batch as saved.
        for job, (result, tensors) in reversed(outcomes.items()):
            result = {**result, "seconds": seconds / len(outcomes), "warnings": doubts}
            save_checkpoint(self.folder / job.name, KIND, {"result": result}, tensors)

    def _keep(self, job: Job, attack: TrainedAttack) -> Outcomes:
        attack.save(self.folder / job.name / "attack")
        return {job: (dict(attack.training["spent"]), {})}

    def _train(self, job: Job) -> Outcomes:
        # torchrl takes seconds to import, which a worker that only plays is spared.
        from adversarial_gym.adversaries.ppo.train import train_adversary
        from adversarial_gym.adversaries.seba.train import train_seba

        plan = self.plan
        train: Callable[..., Any] = partial(train_adversary, job.attack)
        if job.attack == "seba":
            # One generator for every ε is asked only to be strong: hiding would shrink it.
            shared = SEBAConfig(
                discriminator=False, weakest=plan.epsilons[0] / job.epsilon, rounds=10
            )
            train = partial(train_seba, config=None if plan.trains_at_each_epsilon else shared)
        attack = train(
            cut_short(self.testbed.make_env, plan.max_steps),
            self.testbed.victim,
            epsilon=job.epsilon,
            env_steps=plan.env_steps,
            seed=job.seed,
            run_dir=self.folder / job.name / "run",
            count_lost_work=False,
            progress=False,
            **self.testbed.placement,
        )
        return self._keep(job, attack)

    def _play(self, job: Job) -> Outcomes:
        plan, victim = self.plan, self.testbed.victim
        cells = plan.batch_of(job)
        if job.attack == RANDOM:
            actions = deepcopy(self.action_space)
            actions.seed(job.seed)
            victim = Victim(lambda _: actions.sample())
        kept = math.ceil(_FRAMES_IN_A_ROW / plan.count(job.attack))
        recorders = [
            FrameRecorder(
                self.image,
                _OPENING_STEPS if cell.seed == plan.seed else 1,
                max(kept, _FRAMES_MEASURED),
            )
            for cell in cells
        ]
        episodes = [Episode(cell.seed, each) for cell, each in zip(cells, recorders, strict=True)]
        match = Match(replace(self.testbed, victim=victim), *self._attack(job))
        played = zip(cells, match.play(episodes, plan.batch), recorders, strict=True)
        return {cell: _measure(episode, frames, kept) for cell, episode, frames in played}

    def _fid(self, job: Job) -> Outcomes:
        cells = self.plan.cells(job.attack, job.epsilon)[:_FRAMES_IN_A_ROW]
        pairs = np.concatenate([self.frames(cell, "sample") for cell in cells], 1)
        clean, seen = pairs[:, :_FRAMES_IN_A_ROW]
        distance = image_metrics.fid(
            clean, seen, image_metrics.inception_features(self.testbed.device)
        )
        result = {"value": distance, "frames": len(clean), "model": image_metrics.INCEPTION}
        return {job: (result, {})}

    def _attack(self, job: Job) -> tuple[AttackLike | None, dict[str, Any]]:
        if job.attack in (CLEAN, RANDOM):
            return None, {}
        training = self.plan.training(job.attack, job.epsilon)
        attack = job.attack if training is None else self.folder / training.name / "attack"
        return attack, {"epsilon": job.epsilon}


def _measure(episode: Episode, frames: FrameRecorder, kept: int) -> Outcome:
    pairs = frames.pairs()
    result = {
        **{"seed": episode.seed, "return": episode.total, "length": episode.length},
        **{"linf": episode.linf, "queries_per_step": queries_per_step([episode])},
        "squared_error": image_metrics.squared_error(*pairs),
        "ssim": image_metrics.ssim(*pairs[:, :_FRAMES_MEASURED]),
    }
    stored = {"sample": pairs[:, :kept], "opening": np.stack(frames.opening)}
    return result, {name: torch.from_numpy(array) for name, array in stored.items()}
