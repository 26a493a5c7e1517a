"""`harden`: from an env factory and an agent to a student that has proved itself."""

import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import gymnasium as gym
import torch

from adversarial_gym.adversaries.problem import AttackProblem
from adversarial_gym.hardening.changes import Changes
from adversarial_gym.hardening.checks import Checks
from adversarial_gym.hardening.convolutions import NETWORKS, network_for
from adversarial_gym.hardening.dagger import HardeningTrainer, refuse_large_images
from adversarial_gym.hardening.demands import check_threat, read_threat, resolve_demands
from adversarial_gym.hardening.learner import Learner
from adversarial_gym.hardening.new_network import NewNetwork
from adversarial_gym.hardening.own_network import OWN, OwnNetwork
from adversarial_gym.hardening.proof import prove
from adversarial_gym.hardening.student import Student
from adversarial_gym.hardening.tuned import TunedVictim
from adversarial_gym.hardening.victim import HardenedVictim
from adversarial_gym.learning.budget import MIN_ENV_STEPS
from adversarial_gym.learning.loop import RunOptions, settle
from adversarial_gym.playing.batched import BatchedEnvs
from adversarial_gym.playing.engine import Engine
from adversarial_gym.playing.entrance import open_engine
from adversarial_gym.playing.envs import FirstRow
from adversarial_gym.playing.outcomes import BUILT_IN, Episode, Metric
from adversarial_gym.playing.pool import Pool
from adversarial_gym.runtime.arguments import require_choice, require_count
from adversarial_gym.runtime.devices import evaluating
from adversarial_gym.runtime.errors import HardeningWarning, UsageError
from adversarial_gym.runtime.seeding import derive_seed, seeded_globals
from adversarial_gym.runtime.stored_files import PathLike, to_json
from adversarial_gym.spaces.actions import action_codec
from adversarial_gym.spaces.descriptions import describe_space
from adversarial_gym.spaces.image_search import ImageKey, PixelRange
from adversarial_gym.spaces.layout import ImageLayout
from adversarial_gym.threats.linf import Linf
from adversarial_gym.threats.natural.pictures import Pictures, find_pictures
from adversarial_gym.threats.natural.threat import Natural
from adversarial_gym.victims.adapters import as_victim
from adversarial_gym.victims.adapters.sb3.files import files_of, with_weights
from adversarial_gym.victims.adapters.sb3.policies import TrainingEnv
from adversarial_gym.victims.copying import module_of
from adversarial_gym.victims.inspection.identity import identify
from adversarial_gym.victims.victim import Victim

KIND = "hardening"
_USUAL = {"threat": "observation", "seed": 0, "metric": None}
_UNSET = ("epsilon", "area", "changes", "pictures", "max_steps", "layout", "key", "pixel_range")
_SIZES = ("network", "env_steps", "samples_per_step")
_PLANNED_STEPS = {"shallow": 50_000, "deep": 200_000, OWN: 20_000}  # of the first plan, at least
_PLANS = 4  # by default, training goes on for up to so many times that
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
    area: float | None = None,
    threat: Any = None,
    factors: Sequence[str] | Mapping[str, Any] | None = None,
    pictures: Pictures = None,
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
) -> HardenedVictim | TunedVictim:
    """Train a student to give the agent's answers to clean frames on changed ones, and test it.

    The agent is only asked, and never altered. Read the student's `proof`: a failure also warns.

    Args:
        make_env: Builds the env as the agent sees it: a single env, or a batched one.
        policy: The agent: a function from an observation to an action, a model, or a `Victim`.
        epsilon: For an attack, by default 8/255.
        area: For a patch, as a share of the image. By default 0.02.
        threat: `"observation"` (the default), `"camera"`, `"timed"`, `"patch"`, `"natural"`,
            `"all"`, or the report of any audit or its path, for whatever broke the agent there.
        factors: For `"natural"`, the names of some, or a dict of the strengths to stand.
        pictures: For distractors and textures, as for `NaturalShiftWrapper`.
        metric: What the proof goes by, as for `audit`.
        env_steps: The most for the training, which stops once it gains no more. By default 200,000,
            800,000 for the deep network, or 80,000 for your own. Checks and the proof take more.
        samples_per_step: The frames that the student learns from for each env step. By default 16,
            and fewer in a long run.
        network: `"own"` fine-tunes a copy of the agent's module. Otherwise the student is a new
            network: `"shallow"`, or `"deep"`, which is the default where the scene is not still.
        episodes: For the proof's first look at each row. It adds as many as it needs.
        batch: The most envs that play in step. Training takes 8, or 64 of a batched env.
        workers: The most processes for the proof, as for `evaluate`.
        run_dir: Where each round is saved. A call resumes from it, and takes from it the settings
            that it leaves at `None`.
        scene: Where the env's MuJoCo model is, as for `NaturalShiftWrapper`.
        max_steps: With `seed`, `layout`, `key`, `pixel_range`, `device` and `progress`, as for
            `audit`.
    """
    stated: Any = {"epsilon": epsilon, "area": area, "pictures": find_pictures(pictures) or None}
    stated |= {"env_steps": env_steps, "samples_per_step": samples_per_step, "network": network}
    place: Any = {"layout": layout, "key": key, "pixel_range": pixel_range}
    stated |= {"max_steps": max_steps, "seed": seed, "batch": batch, **place}
    stated["metric"] = judge.name if (judge := Metric.of(metric)) else None
    stated = read_threat(threat) | {k: x for k, x in stated.items() if x is not None}
    settings: Any = _USUAL | dict.fromkeys(_UNSET + _SIZES) | settle(run_dir, KIND, **stated)
    if settings.pop("spaces", None):  # a resumed run's, which are compared as its folder is opened
        settings.setdefault("planned_steps", settings["env_steps"])
    _check(settings, factors, episodes)
    require_count(0, workers=workers or 0)
    if judge is None and settings["metric"] not in (None, *BUILT_IN):
        raise UsageError(
            f"That report or run was judged by your function {settings['metric']!r}. Pass it again "
            "as metric=."
        )
    judge = judge or Metric.of(settings["metric"])
    place, victim = {name: settings[name] for name in place}, as_victim(policy)
    options = {"device": device, "max_steps": settings["max_steps"], "batch": settings.get("batch")}
    options |= {"pictures": settings["pictures"], "scene": scene}
    with (
        evaluating(module_of(victim)),  # its batch norm would learn from what it is asked
        open_engine(make_env, victim, examines=True, **options, **place) as engine,
    ):
        with seeded_globals(derive_seed(settings["seed"], "student")):
            trainer = _train(engine, settings, factors, place, judge, workers, run_dir, progress)
            robust = _finish(trainer, engine, policy, victim, settings)
        with Pool(engine, workers) as pool:
            demands = trainer.networks.changes.demands
            robust.proof = prove(pool, robust, demands, episodes, progress, judge)
    if not robust.proof.passed:
        warnings.warn(f"The hardening failed.\n{robust.proof}", HardeningWarning, stacklevel=4)
    return robust


def _train(
    engine: Engine,
    settings: dict[str, Any],
    factors: Any,
    place: Mapping[str, Any],
    metric: Metric | None,
    workers: int | None,
    run_dir: PathLike | None,
    progress: bool,
) -> HardeningTrainer:
    """It adds to `settings` what it resolves."""
    testbed, envs, env = engine.testbed, engine.envs, FirstRow(engine.envs)
    refuse_large_images((image := testbed.image(env)).space.low.nbytes)
    action_codec(env.action_space)  # which names the kinds that it takes
    spaces: Any = str(env.observation_space), str(env.action_space)
    settings |= _resolve_sizes(settings, env, image)
    changing = Natural(image, testbed.scene, testbed.pictures)
    changes = Changes(resolve_demands(settings, factors, engine), changing)
    usual = _MOST_ROWS if isinstance(envs, BatchedEnvs) else _ENVS
    settings["batch"] = settings.get("batch") or min(envs.limit, usual)
    problem = AttackProblem(Linf(image), changes.epsilon, engine.policy())
    problem.extras(example := env.reset(seed=derive_seed(settings["seed"], "example"))[0])
    identity = identify(testbed.victim, env, testbed.factory.make_env) if run_dir else {}
    if settings["network"] == OWN:
        learner: Learner = OwnNetwork(problem, changes, example)
    else:
        cameras, agent = {**place, "key": [each.path for each in image.images]}, testbed.victim
        habits = agent.chunk, agent.cadence.frames, agent.recurrent
        spaces = describe_space(_without_instruction(engine)), describe_space(env.action_space)
        student = Student(spaces[0], spaces[1], cameras, settings["network"], *habits)
        learner = NewNetwork(student, changes).to(testbed.device)
    with ExitStack() as opened:
        folder = opened.enter_context(
            RunOptions(run_dir=run_dir).open(KIND, settings | {"spaces": spaces})
        )
        opened.callback(setattr, envs, "limit", envs.limit)
        envs.limit = min(envs.limit, settings["batch"])
        # A CPU's cores are better spent on learning than on envs.
        opened.enter_context(Pool(engine, 0 if testbed.device == "cpu" else workers))
        checks = Checks(engine, changes.demands, metric, settings["seed"])
        trainer = HardeningTrainer(learner, problem, engine, checks, settings, folder, identity)
        trainer.train(f"hardening ({settings['network']} network)", progress)
    return trainer


def _finish(
    trainer: HardeningTrainer, engine: Engine, policy: Any, agent: Victim, settings: Any
) -> HardenedVictim | TunedVictim:
    """The best student that was checked. `policy` is the agent as the user passed it."""
    trainer.keep_the_best()
    training = {"victim": agent.name, "settings": settings, "env_steps": trainer.env_steps}
    training = json.loads(to_json(training | trainer.checks.summary()))
    learner, name = trainer.networks, f"{agent.name}, hardened"
    if isinstance(learner, NewNetwork):
        with seeded_globals(derive_seed(settings["seed"], "critics")):
            learner.fit_critics(trainer.replay, trainer.env_steps)
        training["sb3"] = json.loads(to_json(_sb3_wrapping(engine, agent)))
        return HardenedVictim(learner.student.half_precision(), training, name)
    assert isinstance(learner, OwnNetwork)
    robust = TunedVictim(learner.finish(), training, name)
    robust.training_env = agent.training_env
    if hasattr(policy, "get_vec_normalize_env"):  # an SB3 model in memory
        with suppress(Exception):  # one that cannot be saved leaves a state dict
            robust.files = partial(with_weights, files_of(policy))
    return robust


def _check(settings: Mapping[str, Any], factors: Any, episodes: int | None) -> None:
    check_threat(settings, factors)
    if settings["network"] is not None:
        require_choice([*NETWORKS, OWN], network=settings["network"])
    for name, least in (("env_steps", MIN_ENV_STEPS), ("samples_per_step", 1)):
        if settings[name] is not None:
            require_count(least, **{name: settings[name]})
    require_count(2, episodes=2 if episodes is None else episodes)


def _without_instruction(engine: Engine) -> gym.Space:
    """The observations, less the text that was added to them for a LeRobot policy."""
    space, bare = engine.envs.observation_space, engine.testbed.factory.bare_space
    if not (isinstance(space, gym.spaces.Dict) and isinstance(bare, gym.spaces.Dict)):
        return space
    kept = [
        (k, x) for k, x in space.items() if k in bare.spaces or not isinstance(x, gym.spaces.Text)
    ]
    return gym.spaces.Dict(kept)


def _resolve_sizes(settings: Mapping[str, Any], env: gym.Env, image: ImageLayout) -> dict[str, Any]:
    """Where scenes vary, a student needs to see more of them, and each less often."""
    network = settings["network"] or network_for(env, image, settings["seed"])
    steps = planned = settings["env_steps"] or _PLANS * _PLANNED_STEPS[network]
    while planned >= 2 * _PLANNED_STEPS[network]:  # each later plan is twice as long
        planned //= 2
    samples = min(_MOST_PER_STEP, max(_FEWEST_PER_STEP, _SAMPLES // planned))
    sizes = dict(
        zip(_SIZES, (network, steps, settings["samples_per_step"] or samples), strict=True)
    )
    return sizes | {"planned_steps": settings.get("planned_steps", planned)}


def _sb3_wrapping(engine: Engine, victim: Victim) -> Any:
    """What was added to the user's env for their model, and must be for the student too."""
    if not isinstance(trained := victim.training_env, TrainingEnv):
        return None
    recipe = {k: x for k, x in trained.recipe.items() if k in ("env_wrapper", "vec_env_wrapper")}
    if engine.testbed.factory.bare_space == engine.envs.observation_space and not recipe:
        return None
    # These two say how many frames the emulator skipped beneath Atari's wrappers.
    skip = {k: x for k, x in trained.recipe.get("env_kwargs", {}).items() if k == "frameskip"}
    recipe |= {"env": trained.recipe.get("env", ""), "env_kwargs": skip}
    observations = describe_space(trained.observation_space)
    return {"observations": observations, "recipe": recipe, "masked": trained.masked}
