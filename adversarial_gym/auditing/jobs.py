"""The work behind an audit's jobs, as functions of an engine that can be sent to any process."""

import math
import shutil
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import adversarial_gym
from adversarial_gym.adversaries.seba.config import SEBAConfig
from adversarial_gym.attacks.attack import Attack
from adversarial_gym.attacks.loading import load_attack
from adversarial_gym.attacks.registry import attack_class
from adversarial_gym.auditing.diagnosis import diagnose
from adversarial_gym.auditing.settings import Settings, needs
from adversarial_gym.auditing.trials import BASELINES, BLIND, CLEAN, EPISODES, RANDOM, Job, Trial
from adversarial_gym.auditing.tuning import TUNING
from adversarial_gym.evaluation import image_metrics
from adversarial_gym.evaluation.frames import FrameRecorder, animation_file, recording, still_file
from adversarial_gym.evaluation.reach import find_aims
from adversarial_gym.evaluation.replay import side_by_side
from adversarial_gym.evaluation.screening import screen
from adversarial_gym.evaluation.statistics import TELLING_EPISODES
from adversarial_gym.evaluation.threshold import habits_in
from adversarial_gym.learning.budget import MIN_ENV_STEPS
from adversarial_gym.playing.batched import BatchedEnvs
from adversarial_gym.playing.conditions import AT_RANDOM, Condition, Habits
from adversarial_gym.playing.engine import (
    Engine,
    Request,
    had_no_gradient,
    queries_per_step,
    work_of,
)
from adversarial_gym.playing.envs import FirstRow
from adversarial_gym.playing.factories import cut_short
from adversarial_gym.playing.outcomes import RETURN, Episode, Metric
from adversarial_gym.playing.starts import Starts
from adversarial_gym.runtime.errors import AttackWarning
from adversarial_gym.threats.threat import Threat
from adversarial_gym.victims.access import Access

FILM_STEPS = 60
FID_FRAMES = 256
_STILL_STEPS = 20
_FRAMES_MEASURED = 16
_USUAL_QUERIES = 20  # of an attack that does not say
_LARGEST_SAVED_IMAGE = 2**16  # bytes. A larger one's replay would fill the disk

Outcome = tuple[dict[str, Any], dict[str, Tensor]]
"""A job's result, which counts its `env_steps` and `victim_queries`, and any tensors."""


@dataclass(frozen=True)
class Context:
    """What an audit is of."""

    settings: Settings
    threat: Threat
    given: Mapping[str, Attack]
    """The user's own attacks, by their labels."""
    access: Access
    action_space: Any
    starts: Starts
    metric: Metric | None
    """The one that the user stated."""
    max_queries: float
    chunk: int
    """The steps that one look of the agent lasts."""
    habits: list[Any] = field(default_factory=list)
    """What the blind policy draws from, once the agent has played."""
    _attacks: dict[Trial, Attack] = field(default_factory=dict)

    def attack(self, trial: Trial) -> Attack:
        """One object for all strengths, so that they share a batch."""
        if trial.own:
            return self.given[trial.attack]
        if (key := trial.training or trial.at(0)) not in self._attacks:
            self._attacks[key] = load_attack(trial.attack, **dict(trial.options))
        return self._attacks[key]

    def learn(self, training: Trial, outcome: Outcome) -> None:
        """Take in what a training made."""
        details, weights = outcome
        self._attacks[training] = attack_class(training.attack).of_stored(
            details["attack"], weights
        )

    @property
    def clone_epsilon(self) -> float:
        """At which a clone is trained: the last but one, since SEBA is trained at the last."""
        return self.settings.ladder[-2:][0]

    def training_steps(self, trial: Trial) -> int:
        """A clone has less to learn of a small image."""
        enough = self.threat.layout.space.low.size // TUNING.values_for_a_step
        most = self.settings.env_steps
        return max(MIN_ENV_STEPS, min(most, enough)) if trial.attack == "clone" else most

    def training_queries(self, trial: Trial) -> float:
        """About as many as it will take."""
        return (12 if trial.attack == "clone" else 5) * self.training_steps(trial)

    def is_white_box(self, trial: Trial) -> bool:
        """Whether it needs the victim's gradients or its critic."""
        if trial.is_natural:
            return False
        needed = self.given[trial.attack].needs if trial.own else needs(trial.attack)
        return bool(needed & (Access.GRADIENTS | Access.CRITIC))

    def label(self, trial: Trial) -> str:
        """As the report writes it."""
        return trial.label

    def controls(self, trial: Trial) -> list[Trial]:
        """Those that a break by this trial must be set beside, if it has its own."""
        return []

    def describe(self, trial: Trial) -> dict[str, Any]:
        """More for its row."""
        return {}

    def stated_queries(self, trial: Trial) -> float:
        """For each step, going by its settings."""
        if trial.training or trial.is_natural or trial in BASELINES:
            return 0
        attack = self.attack(trial)
        queries = getattr(attack, "queries", _USUAL_QUERIES if attack.needs else 0)
        return queries if isinstance(queries, int) else _USUAL_QUERIES

    def work(self, jobs: Sequence[Job], home: Path | None) -> Callable[[Engine], list[Outcome]]:
        """For any number of episodes, or for one other job. A training resumes within `home`."""
        job, settings = jobs[0], self.settings
        if job.kind in EPISODES:
            return partial(_play, jobs, list(map(self._request, jobs)), settings.fid, self.metric)
        if job.kind == "screen":
            return partial(_screen, job.screened, settings, self.threat)
        if job.kind == "aim":
            return partial(_aim, job, settings, self.threat)
        if job.kind == "train":
            small = self.threat.layout.space.low.nbytes <= _LARGEST_SAVED_IMAGE
            settings = replace(settings, env_steps=self.training_steps(job.trial))
            return partial(_train, job, settings, self.metric, home if small else None)
        illustrate = _ILLUSTRATORS[job.kind]
        return partial(illustrate, self._request(job), job.trial.attack)

    def _request(self, job: Job) -> Request:
        trial, seed = job.trial, self.settings.seed + job.episode
        if trial == CLEAN:  # under a threat, each frame is checked against its space
            return Request(Condition(self.threat), seed, job.limit)
        if trial in (RANDOM, BLIND):
            habits = Habits(self.habits if trial == BLIND else ())
            return Request(AT_RANDOM._replace(habits=habits), seed, job.limit)
        attack = None if trial.is_natural else self.attack(trial)
        threat = self.threat if attack is None else attack.confine(self.threat)
        return Request(Condition(threat, trial.strength, attack), seed, job.limit)


def _play(
    jobs: Sequence[Job],
    requests: Sequence[Request],
    fid: bool,
    metric: Metric | None,
    engine: Engine,
) -> list[Outcome]:
    layout = engine.testbed.image(engine.envs)
    kept = {
        n: math.ceil(FID_FRAMES / job.measured) * fid for n, job in enumerate(jobs) if job.measured
    }
    frames = {
        n: FrameRecorder(layout, 0, max(count, _FRAMES_MEASURED)) for n, count in kept.items()
    }
    outcomes, opening = [], TUNING.shortest_opening
    for number, episode in enumerate(engine.play(requests, recording(frames))):
        job, features = jobs[number], {}
        found = (metric or RETURN).record(episode)
        found |= {"linf": episode.linf, "queries_per_step": queries_per_step([episode])}
        found["changed_steps"] = len(episode.changed_steps)
        found["cut"] = episode.cut and job.limit is not None
        if number in frames:
            pairs = frames[number].pairs()
            found["squared_error"] = image_metrics.squared_error(*pairs)
            found["ssim"] = image_metrics.ssim(*pairs[:, :_FRAMES_MEASURED])
        if kept.get(number):
            network = image_metrics.inception_features(engine.testbed.device)
            embedded = [image_metrics.embed(each, network) for each in pairs[:, : kept[number]]]
            features["features"] = torch.stack(embedded)
        so_far = list(accumulate(episode.rewards))[opening - 1 :: opening]
        result: dict[str, Any] = {"episode": found, "so_far": so_far, "identity": episode.identity}
        result["flat"] = had_no_gradient([episode])
        if job.trial == CLEAN and job.episode < TELLING_EPISODES:
            result["habits"] = engine.envs.action_space.to_jsonable(habits_in(episode))
        result |= _spent([episode], engine, victim_played=job.trial not in (RANDOM, BLIND))
        outcomes.append((result, features))
    return outcomes


def _screen(
    attacks: Sequence[str], settings: Settings, threat: Threat, engine: Engine
) -> list[Outcome]:
    epsilons = settings.ladder[0], settings.ladder[-1]
    return [(screen(engine, attacks, epsilons, settings.seed, TUNING.fewer_queries, threat), {})]


def _aim(job: Job, settings: Settings, threat: Threat, engine: Engine) -> list[Outcome]:
    strength, length = job.trial.strength, job.limit or 0
    return [(find_aims(engine, threat, strength, TUNING.cheap_queries, length, settings.seed), {})]


def _train(
    job: Job, settings: Settings, metric: Metric | None, home: Path | None, engine: Engine
) -> list[Outcome]:
    testbed, epsilon = engine.testbed, job.trial.strength
    # The public names load on first use, so a worker that only plays is spared torchrl's import.
    train: Callable[..., Any] = partial(adversarial_gym.train_adversary, job.trial.attack)
    if job.trial.attack == "seba":
        # A quick generator is asked only to be strong, and the largest serves every ε.
        weakest = settings.ladder[0] / epsilon if epsilon == settings.ladder[-1] else 1.0
        quick = SEBAConfig(discriminator=False, weakest=weakest, rounds=10)
        train = partial(adversarial_gym.train_seba, config=None if settings.thorough else quick)
    make_env: Callable[[], Any] = partial(FirstRow, engine.envs)
    if isinstance(engine.envs, BatchedEnvs) and engine.starts.period is None:
        make_env = cache(lambda: engine.envs.env)  # a cached env is not closed
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", AttackWarning)
        attack = train(
            cut_short(make_env, job.limit or testbed.max_steps),
            testbed.victim,
            epsilon=epsilon,
            env_steps=max(MIN_ENV_STEPS, settings.env_steps // (2 if job.trial.brief else 1)),
            seed=settings.seed,
            run_dir=home,
            count_lost_work=False,
            threat=settings.threat,
            metric=metric,
            progress=False,
            **testbed.placement,
        )
    if home is not None:
        shutil.rmtree(home, ignore_errors=True)
    doubts = sorted({str(each.message) for each in caught if each.category is AttackWarning})
    details, weights = attack.stored()
    return [({**attack.training["spent"], "warnings": doubts, "attack": details}, weights)]


def _film(request: Request, name: str, engine: Engine) -> list[Outcome]:
    """The opening of a row's first episode is played again, so no other job keeps frames."""
    frames = FrameRecorder(engine.testbed.image(engine.envs), FILM_STEPS, 0)
    episodes = engine.play([request], recording({0: frames}))
    # Between two looks of a policy with chunks, nothing is attacked.
    shown = [pair for pair in frames.opening if not np.array_equal(*pair)] or frames.opening
    film = animation_file(shown, shown, name, ".webp")
    return [(_spent(episodes, engine), _picture(film))]


def _replay(request: Request, _: str, engine: Engine) -> list[Outcome]:
    film, episodes = side_by_side(engine, request)
    return [(_spent(episodes, engine), _picture(film))]


def _diagnose(request: Request, _: str, engine: Engine) -> list[Outcome]:
    found, picture = diagnose(engine, request)
    return [(found, {} if picture is None else _picture(picture))]


def _still(request: Request, _: str, engine: Engine) -> list[Outcome]:
    """The same moment without and with a natural change, reached by the same random actions."""
    changed = request.condition._replace(at_random=True)
    layout = engine.testbed.image(engine.envs)
    frames = {number: FrameRecorder(layout, _STILL_STEPS, 0) for number in range(2)}
    requests = [Request(each, request.seed, _STILL_STEPS) for each in (AT_RANDOM, changed)]
    episodes = engine.play(requests, recording(frames))
    before, after = (each.opening[-1] for each in frames.values())
    stills = before[1] if engine.starts.paired else after[0], after[1]
    found = {"changed": not np.array_equal(before[1], after[1]), **_spent(episodes, engine, False)}
    return [(found, _picture(still_file(stills, ("clean", "changed"))))]


_ILLUSTRATORS = {"film": _film, "replay": _replay, "still": _still, "diagnose": _diagnose}


def _picture(file: bytes) -> dict[str, Tensor]:
    return {"picture": torch.frombuffer(bytearray(file), dtype=torch.uint8)}


def _spent(
    episodes: Sequence[Episode], engine: Engine, victim_played: bool = True
) -> dict[str, int]:
    return work_of(episodes, engine.testbed.victim.cadence if victim_played else None)
