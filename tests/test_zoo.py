"""Every shipped file, loaded and run."""

from dataclasses import asdict
from functools import partial
from json import dumps, loads
from pathlib import Path

import gymnasium as gym
import pytest

import adversarial_gym as ag
from adversarial_gym import zoo
from adversarial_gym.agents.victims.recipe import PixelRecipe, read_recipe
from adversarial_gym.core.checkpoint import read_manifest
from adversarial_gym.envs.registration import CLEAN_IDS, attacked_id

AGENTS = Path(__file__).parents[1] / "agents"
# Steps, and a return within them that a random policy is far from.
OPENINGS = {
    "cheetah-run": (80, 60),
    "reacher-hard": (50, 50),
    "hopper-stand": (100, 60),
    "pong": (300, 2),
    "freeway": (300, 3),
    "alien": (250, 400),
}


def test_every_victim_has_a_generator():
    assert zoo.names("victim") == zoo.names("seba") == sorted(OPENINGS)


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


@pytest.mark.parametrize("task", zoo.names("victim"))
def test_the_victim_has_a_critic(task):
    options = {"episodes": 1, "max_steps": 2, "queries": 2}
    result = ag.evaluate(
        partial(gym.make, CLEAN_IDS[task]), ag.load_victim(task), "critic", **options
    )
    assert result.linf == pytest.approx(8 / 255)


@pytest.mark.parametrize("task", zoo.names("victim"))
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
