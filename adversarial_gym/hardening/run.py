"""`harden`: from an env factory and an agent to a student that has proved itself."""

import json
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
import torch

from adversarial_gym.adversaries.problem import AttackProblem
from adversarial_gym.hardening import natural
from adversarial_gym.hardening.convolutions import NETWORKS, network_for
from adversarial_gym.hardening.dagger import HardeningTrainer, refuse_large_images
from adversarial_gym.hardening.learner import Learner
from adversarial_gym.hardening.proof import prove
from adversarial_gym.hardening.student import Student
from adversarial_gym.hardening.victim import HardenedVictim
from adversarial_gym.learning.budget import MIN_ENV_STEPS
from adversarial_gym.learning.loop import RunOptions, settle
from adversarial_gym.playing.batched import BatchedEnvs
from adversarial_gym.playing.engine import Engine
from adversarial_gym.playing.entrance import open_engine
from adversarial_gym.playing.envs import Envs, FirstRow
from adversarial_gym.playing.outcomes import Episode, Metric
from adversarial_gym.playing.pool import Pool
from adversarial_gym.runtime.arguments import require_choice, require_count
from adversarial_gym.runtime.errors import HardeningWarning, UsageError
from adversarial_gym.runtime.seeding import derive_seed, seeded_globals
from adversarial_gym.runtime.stored_files import PathLike, find_document, read_document, to_json
from adversarial_gym.spaces.actions import action_codec
from adversarial_gym.spaces.descriptions import describe_space
from adversarial_gym.spaces.image_search import ImageKey, PixelRange
from adversarial_gym.spaces.layout import ImageLayout
from adversarial_gym.threats.linf import DEFAULT_EPSILON, Linf, require_change
from adversarial_gym.threats.natural.factors import NATURAL
from adversarial_gym.threats.natural.threat import Natural
from adversarial_gym.threats.registry import THREATS
from adversarial_gym.victims.adapters import as_victim
from adversarial_gym.victims.chunks import Cadence
from adversarial_gym.victims.inspection.identity import identify
from adversarial_gym.victims.victim import Victim

KIND = "hardening"
_THREATS = ("observation", "camera", NATURAL)
_USUAL = {"threat": "observation", "seed": 0}
_UNSET = ("epsilon", "changes", "max_steps", "layout", "key", "pixel_range")
_SIZES = ("network", "env_steps", "samples_per_step")
_ENV_STEPS = {"shallow": 50_000, "deep": 200_000}
_SAMPLES, _FEWEST_PER_STEP, _MOST_PER_STEP = 1_200_000, 4, 16
_ENVS = 8  # that are built for the training
_MOST_ROWS = 64  # of a batched env. With more, each would play only an opening


@torch.inference_mode(False)
@torch.enable_grad()
def harden(
    make_env: Callable[[], Any],
    policy: Any,
    *,
    epsilon: float | None = None,
    threat: Any = None,
    factors: Sequence[str] | Mapping[str, Any] | None = None,
    metric: str | Callable[[Episode], float] | None = None,
    env_steps: int | None = None,
    samples_per_step: int | None = None,
    network: str | None = None,
    episodes: int | None = None,
    max_steps: int | None = None,
    batch: int | None = None,
    workers: int | None = None,
    seed: int | None = None,
    run_dir: PathLike | None = None,
    layout: str | None = None,
    key: ImageKey = None,
    pixel_range: PixelRange = None,
    scene: Any = None,
    device: str | None = None,
    progress: bool = True,
) -> HardenedVictim:
    """Train a student to give the agent's answers to clean frames on changed ones, and test it.

    The agent is only asked, and never altered. Read the student's `proof`: a failure also warns.

    Args:
        epsilon: By default 8/255.
        threat: `"observation"` (the default), `"camera"`, `"natural"`, or the report of a natural
            audit or its path, for the changes that broke the agent there.
        factors: For `"natural"`, the names of some, or a dict of the strengths to stand.
        metric: What the proof goes by, as for `audit`.
        env_steps: For the training, by default 50,000, or 200,000 for the deep network. The proof
            takes more.
        samples_per_step: The frames that the student learns from for each env step. By default 16,
            and fewer in a long run.
        network: `"shallow"`, or `"deep"`, which is the default where the scene is not still.
        episodes: For the proof's first look at each row. It adds as many as it needs.
        batch: The most envs that play in step. Training takes 8, or 64 of a batched env.
        workers: The most processes for the proof, as for `evaluate`.
        run_dir: Where each round is saved. A call resumes from it, and takes from it the settings
            that it leaves at `None`.
        scene: Where the env's MuJoCo model is, as for `NaturalShiftWrapper`.
    """
    stated: Any = {"epsilon": epsilon, "env_steps": env_steps, "samples_per_step": samples_per_step}
    stated |= {"max_steps": max_steps, "seed": seed, "batch": batch, "network": network}
    stated |= _read_threat(threat)
    place: Any = {"layout": layout, "key": key, "pixel_range": pixel_range}
    settings: Any = _USUAL | dict.fromkeys(_UNSET + _SIZES)
    settings |= settle(run_dir, KIND, **stated, **place)
    settings.pop("spaces", None)  # a resumed run's, which are compared when its folder is opened
    _check(settings, factors, episodes)
    require_count(0, workers=workers or 0)
    judge = Metric.of(metric)
    place, victim = {name: settings[name] for name in place}, as_victim(policy)
    options = {"device": device, "max_steps": settings["max_steps"], "batch": settings.get("batch")}
    with open_engine(make_env, victim, examines=True, scene=scene, **options, **place) as engine:
        bound = engine.testbed.threat(THREATS[settings["threat"]], engine.envs)
        with seeded_globals(derive_seed(settings["seed"], "student")):
            trainer = _train(engine, settings, factors, place, workers, run_dir, progress)
        training = {"victim": victim.name, "settings": settings, "env_steps": trainer.env_steps}
        training["sb3"] = _sb3_wrapping(engine, victim)
        name, strength = f"{victim.name}, hardened", settings["changes"] or settings["epsilon"]
        robust = HardenedVictim(trainer.finish(), json.loads(to_json(training)), name)
        with Pool(engine, workers) as pool:
            robust.proof = prove(pool, robust, bound, strength, episodes, progress, judge)
    if not robust.proof.passed:
        warnings.warn(f"The hardening failed.\n{robust.proof}", HardeningWarning, stacklevel=4)
    return robust


def _train(
    engine: Engine,
    settings: dict[str, Any],
    factors: Any,
    place: Mapping[str, Any],
    workers: int | None,
    run_dir: PathLike | None,
    progress: bool,
) -> HardeningTrainer:
    """It adds to `settings` what it resolves."""
    testbed, envs, env = engine.testbed, engine.envs, FirstRow(engine.envs)
    _refuse_memory(testbed.victim)
    refuse_large_images((image := testbed.image(env)).space.low.nbytes)
    spaces = describe_space(env.observation_space), _actions(env)
    changing = Natural(image, testbed.scene)
    settings |= _resolve_sizes(settings, env, image)
    cameras = {**place, "key": [each.path for each in image.images]}
    student = Student(*spaces, cameras, settings["network"])
    settings |= _resolve_threat(settings, factors, changing, envs)
    usual = _MOST_ROWS if isinstance(envs, BatchedEnvs) else _ENVS
    settings["batch"] = settings.get("batch") or min(envs.limit, usual)
    changes, rows = settings["changes"] or [], envs.limit
    problem = AttackProblem(Linf(image), settings["epsilon"] or 0, engine.policy())
    problem.extras(env.reset(seed=derive_seed(settings["seed"], "example"))[0])
    trained_under = natural.change_frames(changes, changing) if changes else problem.reach
    learner = Learner(student, trained_under).to(testbed.device)
    identity = identify(testbed.victim, env, testbed.factory.make_env) if run_dir else {}
    with ExitStack() as opened:
        folder = opened.enter_context(
            RunOptions(run_dir=run_dir).open(KIND, settings | {"spaces": spaces})
        )
        opened.callback(setattr, envs, "limit", rows)
        envs.limit = min(rows, settings["batch"])
        # A CPU's cores are better spent on learning than on envs.
        opened.enter_context(Pool(engine, 0 if testbed.device == "cpu" else workers))
        conditions = natural.episode_conditions(changes, changing)
        trainer = HardeningTrainer(learner, problem, engine, conditions, settings, folder, identity)
        trainer.train(f"hardening a {settings['network']} student", progress)
    return trainer


def _read_threat(threat: Any) -> dict[str, Any]:
    """A name, or a natural audit's report or its path."""
    findings = getattr(threat, "findings", None)
    if isinstance(threat, str | os.PathLike) and threat not in _THREATS and os.path.exists(threat):
        findings = read_document(find_document(threat, "report.json"), "audit")
    if findings is None:
        return {"threat": threat}
    return {"threat": NATURAL, "changes": natural.changes_of_report(findings)}


def _check(settings: Mapping[str, Any], factors: Any, episodes: int | None) -> None:
    if settings["threat"] not in _THREATS:
        raise UsageError(
            f"threat must be one of {_THREATS}, or the report of a natural audit, not "
            f"{settings['threat']!r}."
        )
    if settings["network"] is not None:
        require_choice(NETWORKS, network=settings["network"])
    for name, least in (("env_steps", MIN_ENV_STEPS), ("samples_per_step", 1)):
        if settings[name] is not None:
            require_count(least, **{name: settings[name]})
    require_count(2, episodes=2 if episodes is None else episodes)
    if settings["threat"] == NATURAL and settings["epsilon"] is not None:
        raise UsageError("Natural changes have no epsilon. State strengths with factors=.")
    if settings["threat"] != NATURAL and factors is not None:
        raise UsageError('factors are for threat="natural".')


def _refuse_memory(victim: Victim) -> None:
    if victim.cadence != Cadence():
        raise UsageError(
            f"{victim.name} takes chunk= or frames=, and a student gives one action for one "
            "observation. Harden a Victim that does so too, such as the first action of each chunk."
        )
    if victim.recurrent:
        raise UsageError(
            f"{victim.name} has memory, and a student has none, so it cannot be hardened. If it "
            "only stacks frames, stack them in the env instead, with FrameStackObservation."
        )


def _actions(env: gym.Env) -> dict[str, Any]:
    action_codec(env.action_space)  # which names the kinds that it takes
    return describe_space(env.action_space)


def _resolve_sizes(settings: Mapping[str, Any], env: gym.Env, image: ImageLayout) -> dict[str, Any]:
    """Where scenes vary, a student needs to see more of them, and each less often."""
    network = settings["network"] or network_for(env, image, settings["seed"])
    steps = settings["env_steps"] or _ENV_STEPS[network]
    samples = min(_MOST_PER_STEP, max(_FEWEST_PER_STEP, _SAMPLES // steps))
    return dict(zip(_SIZES, (network, steps, settings["samples_per_step"] or samples), strict=True))


def _resolve_threat(
    settings: Mapping[str, Any], factors: Any, threat: Natural, envs: Envs
) -> dict[str, Any]:
    if settings["threat"] != NATURAL:
        stated = DEFAULT_EPSILON if settings["epsilon"] is None else settings["epsilon"]
        return {"epsilon": require_change(Linf(threat.layout).check(stated))}
    return {"changes": natural.resolve_changes(settings["changes"], factors, threat, envs)}


def _sb3_wrapping(engine: Engine, victim: Victim) -> Any:
    """What was added to the user's env for their model, and must be for the student too."""
    if (trained := victim.training_env) is None:
        return None
    recipe = {k: x for k, x in trained.recipe.items() if k in ("env_wrapper", "vec_env_wrapper")}
    if engine.testbed.factory.bare_space == engine.envs.observation_space and not recipe:
        return None
    observations = describe_space(trained.observation_space)
    return {"observations": observations, "recipe": recipe, "masked": trained.masked}
