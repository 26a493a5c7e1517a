import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from toys import Lamps, lamp_policy, lamp_victim

import adversarial_gym as ag
from adversarial_gym.evaluation.comparison import compare_attacks
from adversarial_gym.evaluation.frames import save_animation
from adversarial_gym.evaluation.image_metrics import fid, frechet_distance, psnr
from adversarial_gym.playing.entrance import open_engine
from adversarial_gym.playing.pool import Pool
from adversarial_gym.runtime.seeding import derive_seed


def test_a_result_has_its_episodes_spread_and_cost():
    result = ag.evaluate(Lamps, lambda image: 0, "brightness", episodes=6, seed=3, epsilon=2 / 255)
    assert result.seeds == [3, 4, 5, 6, 7, 8]
    assert result.lengths == [20] * 6
    assert result.interval[0] < result.mean == np.mean(result.returns) < result.interval[1]
    assert result.std == np.std(result.returns, ddof=1)
    assert result.linf == pytest.approx(2 / 255)
    assert ag.evaluate(Lamps, lamp_victim(), "mad", episodes=1, max_steps=2).queries_per_step == 11


def test_one_episode_claims_no_spread():
    result = ag.evaluate(Lamps, lamp_policy, episodes=1)
    assert (result.mean, result.std, result.interval) == (20, None, None)


def test_a_budget_without_an_attack_is_refused():
    with pytest.raises(ag.AdversarialGymError, match="none was given"):
        ag.evaluate(Lamps, lamp_policy, epsilon=8 / 255)


def test_training_never_uses_a_small_seed():
    assert min(derive_seed(seed, "judging") for seed in range(2000)) >= 2**20


def test_psnr():
    clean = np.full((2, 4, 4, 3), 100, np.uint8)
    assert psnr(clean, clean + 8) == psnr(clean + 8, clean) == pytest.approx(30.07, abs=0.01)
    assert psnr(clean, clean) is None


def test_fid_of_a_shift_is_its_squared_length():
    class MeanColour(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(()))

        def forward(self, frames):
            return self.gain * frames.float().mean((2, 3))

    clean = np.random.default_rng(0).integers(200, size=(50, 2, 2, 3), dtype=np.uint8)
    assert fid(clean, clean + 2, MeanColour()) == pytest.approx(3 * 2**2, abs=0.01)


@pytest.mark.parametrize("count", [5, 60], ids=["fewer frames than features", "more"])
def test_the_frechet_distance_is_that_of_torchmetrics(count):
    from torchmetrics.image.fid import FrechetInceptionDistance

    torch.manual_seed(0)
    first, second = torch.randn(2, count, 12, dtype=torch.float64) @ torch.randn(2, 12, 12).double()
    features = nn.Identity()
    features.num_features = 12
    reference = FrechetInceptionDistance(features)
    reference.update(first, real=True)
    reference.update(second, real=False)
    assert frechet_distance(first, second) == pytest.approx(reference.compute().item(), rel=1e-5)


def test_the_animation_shows_both_runs_and_the_magnified_difference(tmp_path):
    with open_engine(Lamps, lamp_policy) as engine:
        sources = {"brightness": ("brightness", {})}
        _, (clean, attacked) = compare_attacks(
            Pool(engine), sources, range(3), None, "observation", None, False
        )
    assert attacked.summary()["frames"] == 60
    assert attacked.summary()["psnr"] == pytest.approx(30.07, abs=0.01)
    save_animation(tmp_path / "a.png", clean.opening, attacked.opening, "brightness")
    with Image.open(tmp_path / "a.png") as animation:
        left, middle, right = np.split(np.array(animation)[20:], 3, axis=1)
        assert animation.n_frames == 10
    assert np.array_equal(middle, left + 8)
    assert (right == 128 + 15 * 8).all()
