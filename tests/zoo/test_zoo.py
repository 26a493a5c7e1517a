"""Every shipped file, loaded and run."""

from dataclasses import asdict
from functools import partial
from json import dumps, loads
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from gymnasium.utils.env_checker import check_env

import adversarial_gym as ag
from adversarial_gym import zoo
from adversarial_gym.envs.registration import CLEAN_IDS, attacked_id
from adversarial_gym.evaluation.image_metrics import squared_error
from adversarial_gym.recipes.recipe import PixelRecipe, read_recipe
from adversarial_gym.runtime.stored_files import read_manifest
from adversarial_gym.world_model.model import Dream, WorldModel

AGENTS = Path(__file__).parents[2] / "agents"
# Steps, and a return within them that a random policy is far from.
OPENINGS = {
    "cheetah-run": (80, 60),
    "walker-walk": (80, 60),
    "walker-run": (80, 40),
    "reacher-hard": (50, 50),
    "hopper-stand": (100, 60),
    "pong": (300, 2),
    "freeway": (300, 3),
    "alien": (250, 400),
}


def test_every_task_has_a_victim_and_a_generator():
    assert set(zoo.names("victim")) >= set(zoo.names("seba")) == set(CLEAN_IDS)


@pytest.mark.parametrize("name", sorted(set(zoo.names("victim")) - set(CLEAN_IDS)))
def test_a_robust_victim_plays_on_under_what_stops_the_plain_one(name):
    victim, task = ag.load_victim(name), name.removesuffix("-robust")
    (steps, competent), epsilon = OPENINGS[task], victim.training["settings"]["epsilon"]
    options = {"episodes": 1, "max_steps": steps, "epsilon": epsilon, "queries": 3}
    assert (
        ag.evaluate(partial(gym.make, CLEAN_IDS[task]), victim, "pgd", **options).mean
        >= competent / 2
    )
    assert (AGENTS / name / "README.md").is_file()


@pytest.mark.parametrize("task", zoo.names("seba"))
def test_the_victim_plays_and_its_generator_stops_it_without_queries(task):
    steps, competent = OPENINGS[task]
    victim, clean_id = ag.load_victim(task), CLEAN_IDS[task]
    clean, attacked = (
        ag.evaluate(partial(gym.make, env_id), victim, episodes=1, max_steps=steps)
        for env_id in (clean_id, attacked_id(clean_id, "seba"))
    )
    assert clean.mean >= competent
    assert attacked.mean < competent / 2
    assert attacked.linf == pytest.approx(8 / 255)
    assert attacked.queries_per_step == 0


@pytest.mark.parametrize("task", CLEAN_IDS)
def test_the_victim_has_a_critic(task):
    options = {"episodes": 1, "max_steps": 2, "queries": 2}
    result = ag.evaluate(
        partial(gym.make, CLEAN_IDS[task]), ag.load_victim(task), "critic", **options
    )
    assert result.linf == pytest.approx(8 / 255)


@pytest.mark.parametrize("task", CLEAN_IDS)
def test_the_victim_was_built_from_the_recipe_in_the_repository(task):
    recipe = read_recipe(AGENTS / task / "victim.toml")
    training = read_manifest(zoo.locate(task, "victim"))["training"]
    if isinstance(recipe, PixelRecipe):
        assert (recipe.settings | recipe.with_teacher).items() <= training["settings"].items()
    else:
        assert {"further": [], **training["recipe"]} == loads(dumps(asdict(recipe)))


@pytest.mark.parametrize("task", zoo.names("seba"))
def test_the_generator_kept_to_a_quarter_of_the_papers_budget(task):
    spent = ag.load_attack(task).training["spent"]
    assert spent["env_steps"] <= 40_000
    assert spent["victim_queries"] <= 200_000


@pytest.mark.parametrize("task", ["cheetah-run", "pong"])
def test_the_world_model_foresees_its_task(task):
    imagined_id, victim = CLEAN_IDS[task].replace("-v0", "-Imagined-v0"), ag.load_victim(task)
    assert isinstance(gym.make_vec(imagined_id, 2), ag.WorldModelVectorEnv)
    check_env(imagined := gym.make(imagined_id).unwrapped)
    with gym.make(CLEAN_IDS[task]) as env:
        assert imagined.observation_space == env.observation_space
        assert imagined.action_space == env.action_space
        start, _ = env.reset(seed=0)
        for _ in range(40):
            start, *_ = env.step(victim(start))
        model, real = WorldModel.load(zoo.locate(task, "world-model")), start
        dream = Dream(model, torch.tensor(start)[None])
        for _ in range(4):
            real, *_ = env.step(action := victim(real))
            dream.step(model.spaces.codec.encode(torch.as_tensor(action)[None]))
    error, repeating = (squared_error(each, real) for each in (dream.images[0].numpy(), start))
    assert error < repeating / 2
