"""One job of an audit, as a worker runs it: some episodes, a training, a screening or a film."""

import hashlib
import math
import shutil
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from adversarial_gym.adversaries.seba.config import SEBAConfig
from adversarial_gym.attacks.attack import Attack
from adversarial_gym.attacks.loading import load_attack
from adversarial_gym.auditing.diagnosis import diagnose
from adversarial_gym.auditing.settings import Settings
from adversarial_gym.evaluation import image_metrics
from adversarial_gym.evaluation.episodes import (
    Episode,
    Match,
    play_at_random,
    queries_per_step,
    random_policy,
)
from adversarial_gym.evaluation.frames import FrameRecorder, animation_file, still_file
from adversarial_gym.evaluation.screening import screen
from adversarial_gym.learning.budget import MIN_ENV_STEPS
from adversarial_gym.playing.rollout import Testbed, cut_short
from adversarial_gym.runtime.errors import AttackWarning
from adversarial_gym.spaces.layout import ImageLayout
from adversarial_gym.threats.natural.factors import NATURAL, Factor
from adversarial_gym.wrappers.natural import shifted

ILLUSTRATIONS = ("film", "still", "diagnose")
_STILL_STEPS = 20
FILM_STEPS, FID_FRAMES = 60, 256
_FRAMES_MEASURED = 16
_LARGEST_SAVED_IMAGE = 2**16  # bytes. A larger one's replay would fill the disk
Outcome = tuple[dict[str, Any], dict[str, Tensor]]


class Trial(NamedTuple):
    """An attack at one ε. Its episodes make a row of the report."""

    attack: str
    epsilon: float = 0.0
    options: tuple[tuple[str, Any], ...] = ()
    trained_at: float | None = None
    """For one that the audit trains."""
    brief: bool = False
    """Whether that training gets half of its env steps."""
    own: bool = False
    """Whether `attack` is the label of one that the user gave."""

    def at(self, epsilon: float) -> "Trial":
        """The same attack at another ε."""
        return self._replace(epsilon=epsilon)

    def using(self, **options: Any) -> "Trial":
        """The same attack with more options."""
        return self._replace(options=tuple(sorted((dict(self.options) | options).items())))

    @property
    def label(self) -> str:
        """As the report writes it."""
        return " ".join([self.attack, *(f"{key}={value}" for key, value in self.options)])

    @property
    def training(self) -> "Job | None":
        """The job that must come before its episodes."""
        return (
            Job("train", Trial(self.attack, self.trained_at, brief=self.brief))
            if self.trained_at
            else None
        )


CLEAN, RANDOM = Trial("clean"), Trial("random-policy")


class Job(NamedTuple):
    kind: str
    """`play`, `train`, `screen`, or one of `ILLUSTRATIONS`."""
    trial: Trial
    first: int = 0
    size: int = 1
    """The episodes, as offsets from the audit's seed."""
    limit: int | None = None
    """The steps after which an episode is cut."""
    measured: int = 0
    """If above 0, its frames are measured, as one share of so many."""
    screened: tuple[str, ...] = ()
    """The attacks of a screening."""

    @property
    def name(self) -> str:
        """Of its folder."""
        return f"{self.kind}-{hashlib.sha256(repr(self).encode()).hexdigest()[:16]}"


@dataclass(frozen=True)
class Context:
    """All that a worker needs."""

    testbed: Testbed
    image: ImageLayout
    action_space: gym.Space
    settings: Settings
    given: Mapping[str, Attack]
    folder: Path
    env_id: str | None
    factors: Mapping[str, Factor]

    @torch.inference_mode(False)
    def run(self, job: Job) -> Outcome:
        """Its result counts what it spent, as `env_steps` and `victim_queries`."""
        testbed = replace(self.testbed, max_steps=job.limit or self.testbed.max_steps)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", AttackWarning)
            result, tensors = getattr(self, f"_{job.kind}")(job, testbed)
        doubts = {str(each.message) for each in caught if each.category is AttackWarning}
        return {**result, "warnings": sorted(doubts)}, tensors

    def attack(self, trial: Trial) -> Attack:
        """Trained ones once their training is done."""
        if trial.training is not None:
            return load_attack(self._home(trial.training.trial) / "attack")
        return (
            self.given[trial.attack]
            if trial.own
            else load_attack(trial.attack, **dict(trial.options))
        )

    def match(self, trial: Trial, testbed: Testbed) -> Match:
        """The agent under this trial."""
        if trial in (CLEAN, RANDOM):
            return Match(testbed)
        if trial.attack == NATURAL and not trial.own:
            return Match(shifted(testbed, dict(trial.options), self.factors))
        return Match(testbed, self.attack(trial), {"epsilon": trial.epsilon})

    def _home(self, trained: Trial) -> Path:
        return (
            self.folder / f"{trained.attack}-{255 * trained.epsilon:.9g}{'-brief' * trained.brief}"
        )

    def _screen(self, job: Job, testbed: Testbed) -> Outcome:
        ladder = self.settings.ladder
        return screen(testbed, job.screened, (ladder[0], ladder[-1]), self.settings.seed), {}

    def _train(self, job: Job, testbed: Testbed) -> Outcome:
        # torchrl takes seconds to import, which a worker that only plays is spared.
        from adversarial_gym.adversaries.ppo.train import train_adversary
        from adversarial_gym.adversaries.seba.train import train_seba

        settings, epsilon, home = self.settings, job.trial.epsilon, self._home(job.trial)
        train: Callable[..., Any] = partial(train_adversary, job.trial.attack)
        if job.trial.attack == "seba":
            # A quick generator is asked only to be strong, and the largest serves every ε.
            weakest = settings.ladder[0] / epsilon if epsilon == settings.ladder[-1] else 1.0
            quick = SEBAConfig(discriminator=False, weakest=weakest, rounds=10)
            train = partial(train_seba, config=None if settings.thorough else quick)
        attack = train(
            cut_short(testbed.make_env, testbed.max_steps),
            testbed.victim,
            epsilon=epsilon,
            env_steps=max(MIN_ENV_STEPS, settings.env_steps // (1 + job.trial.brief)),
            seed=settings.seed,
            run_dir=home / "run" if self.image.space.low.nbytes <= _LARGEST_SAVED_IMAGE else None,
            count_lost_work=False,
            progress=False,
            **testbed.placement,
        )
        attack.save(home / "attack")
        shutil.rmtree(home / "run", ignore_errors=True)
        return dict(attack.training["spent"]), {}

    def _play(self, job: Job, testbed: Testbed) -> Outcome:
        seeds = [self.settings.seed + job.first + n for n in range(job.size)]
        kept = math.ceil(FID_FRAMES / job.measured) if job.measured and self.settings.fid else 0
        sample = max(kept, _FRAMES_MEASURED)
        # Reading a frame also checks it against its space.
        measured = job.measured and self.settings.threat != NATURAL
        watched = measured or job.trial == CLEAN
        frames = [FrameRecorder(self.image, 0, sample) if watched else None for _ in seeds]
        episodes = list(map(Episode, seeds, frames))
        if job.trial == RANDOM:
            play_at_random(testbed, self.action_space, episodes)
        else:
            list(self.match(job.trial, testbed).play(episodes, self.settings.batch))
        results, features = [_result(each, job) for each in episodes], {}
        if measured:
            samples = [each.pairs() for each in frames if each is not None]
            for result, pairs in zip(results, samples, strict=True):
                result["squared_error"] = image_metrics.squared_error(*pairs)
                result["ssim"] = image_metrics.ssim(*pairs[:, :_FRAMES_MEASURED])
            if kept:
                network = image_metrics.inception_features(testbed.device)
                pairs = np.concatenate([each[:, :kept] for each in samples], 1)
                features["features"] = torch.stack([image_metrics.embed(x, network) for x in pairs])
        return {"episodes": results, **_spent(episodes, job.trial != RANDOM)}, features

    def _film(self, job: Job, testbed: Testbed) -> Outcome:
        """The opening of a row's first episode is played again, so no other job keeps frames."""
        episode = Episode(self.settings.seed, frames := FrameRecorder(self.image, FILM_STEPS, 0))
        list(self.match(job.trial, testbed).play([episode]))
        film = animation_file(frames.opening, frames.opening, job.trial.attack, ".webp")
        return _spent([episode], True), _picture(film)

    def _diagnose(self, job: Job, testbed: Testbed) -> Outcome:
        match, seed = self.match(job.trial, testbed), self.settings.seed + job.first
        found, picture = diagnose(match, testbed, self.image, self.action_space, seed)
        return found, {} if picture is None else _picture(picture)

    def _still(self, job: Job, testbed: Testbed) -> Outcome:
        """The same moment without and with a natural change, reached by the same random actions."""
        frames = []
        for trial in (CLEAN, job.trial):
            guessing = replace(
                testbed,
                victim=random_policy(self.action_space, self.settings.seed),
                max_steps=_STILL_STEPS,
            )
            episode = Episode(
                self.settings.seed, seen := FrameRecorder(self.image, _STILL_STEPS, 0)
            )
            list(self.match(trial, guessing).play([episode]))
            frames.append(seen.opening[-1][1])
        found = {"changed": not np.array_equal(*frames), **_spent([episode] * 2, False)}
        return found, _picture(still_file(frames, ("clean", "changed")))


def _picture(file: bytes) -> dict[str, Tensor]:
    return {"picture": torch.frombuffer(bytearray(file), dtype=torch.uint8)}


def _result(episode: Episode, job: Job) -> dict[str, Any]:
    return {
        **{"seed": episode.seed, "return": episode.total, "length": episode.length},
        **{"linf": episode.linf, "queries_per_step": queries_per_step([episode])},
        "cut": episode.cut and job.limit is not None,
    }


def _spent(episodes: list[Episode], victim_played: bool) -> dict[str, int]:
    steps = sum(each.length for each in episodes)
    queries = sum(each.queries for each in episodes) + steps * victim_played
    return {"env_steps": steps, "victim_queries": queries}
