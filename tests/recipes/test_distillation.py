from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from toys import Dial

import adversarial_gym as ag
from adversarial_gym.learning.loop import RunOptions
from adversarial_gym.recipes.distillation.dagger import Dagger, DaggerConfig
from adversarial_gym.recipes.distillation.teacher import Teacher, TeacherConfig, train_teacher
from adversarial_gym.recipes.distillation.train import distil
from adversarial_gym.recipes.distillation.training_task import View
from adversarial_gym.recipes.networks import DrQNetwork
from adversarial_gym.recipes.recipe import read_recipe
from adversarial_gym.recipes.storage import save_victim

RECIPE = Path(__file__).parents[2] / "agents/cheetah-run/victim.toml"


def test_a_teacher_learns_and_its_student_and_critic_follow(tmp_path):
    config = TeacherConfig(env_steps=8192, envs=4, horizon=128, critic_warmup=0, discount=0.1)
    teacher = train_teacher(lambda: Dial(False), replace(config, batch_size=128), RunOptions())
    config = DaggerConfig(rounds=14, updates_per_round=20, teacher_rounds=5, critic_updates=600)
    arguments = (lambda quality: Dial(True), teacher, replace(config, discount=0.5))
    network, spaces = distil(*arguments, RunOptions(run_dir=tmp_path / "run"))
    save_victim(network, spaces, tmp_path / "victim", {})
    victim = ag.load_victim(tmp_path / "victim")

    assert ag.evaluate(lambda: Dial(True), victim, episodes=3).mean > 33  # doing nothing: 20
    grey = torch.full((3, 3, 20, 20), 128.0)
    low, right, high = victim.critic(grey, torch.tensor([[-0.4], [0.0], [0.4]]))
    assert low < right > high
    resumed, _ = distil(*arguments, RunOptions(run_dir=tmp_path / "run"))
    assert torch.equal(resumed(grey / 255), network(grey / 255))


def test_a_student_with_huge_activations_survives_float16():
    torch.manual_seed(0)
    dagger = Dagger(DrQNetwork((3, 20, 20), 1), Teacher(1, 1), DaggerConfig())
    images = torch.rand(8, 3, 20, 20)
    with torch.no_grad():
        for layer in dagger.student.convolutions[::2]:
            layer.weight *= 64
        dagger.centre = dagger.student.convolve(images).mean(0)
        expected = dagger.student.trunk(dagger.student.convolve(images) - dagger.centre)
        assert torch.allclose(dagger.export().features(images), expected, atol=0.02)


def test_a_whole_turn_and_a_hidden_entry_do_not_change_the_teachers_view():
    view = View(angles=[1], hidden=[2])
    assert view(np.array([5, 0, 7])).tolist() == [0, 1, 5]
    assert view(np.array([5, 2 * np.pi, 8])) == pytest.approx([0, 1, 5])


def test_a_recipe_saved_on_windows_reads_the_same(tmp_path):
    file = tmp_path / "victim.toml"
    file.write_text(RECIPE.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert read_recipe(file) == read_recipe(RECIPE)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("round = 3", "'round'"),
        ("rounds = 'many'", "rounds must be int"),
        ("rounds = 0", "positive"),
    ],
)
def test_a_wrong_recipe_is_named(tmp_path, line, message):
    file = tmp_path / "victim.toml"
    file.write_text(f'domain = "cheetah"\ntask = "run"\n[student]\n{line}')
    with pytest.raises(ag.AdversarialGymError, match=f"victim.toml.*{message}"):
        read_recipe(file)
