import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from adversarial_gym.evaluation.sequential import sign_of_mean

DRAWS = {
    "all or nothing": lambda rng, mean: (rng.random(128) < 0.5 + mean) - 0.5,
    "normal": lambda rng, mean: rng.normal(mean, 0.3, 128),
    "a rare disaster": lambda rng, mean: np.where(rng.random(128) < 0.2, -0.5, 0.125) + mean,
}


def signs(kind, mean):
    rng = np.random.default_rng(0)
    return np.array([sign_of_mean(DRAWS[kind](rng, mean), 0.5) for _ in range(200)])


@pytest.mark.parametrize("kind", DRAWS)
def test_at_the_threshold_it_seldom_decides_though_it_looks_after_every_episode(kind):
    found = signs(kind, 0)
    assert max(np.mean(found == 1), np.mean(found == -1)) <= 0.05


@pytest.mark.parametrize("kind", DRAWS)
def test_a_quarter_of_the_advantage_is_decided(kind):
    assert np.mean(signs(kind, -0.25) == -1) > 0.95


@given(st.lists(st.integers(-5, 5), max_size=30), st.sampled_from([1e-6, 1, 1e6]))
def test_neither_the_unit_nor_the_side_matters(gains, unit):
    assert sign_of_mean([-unit * gain for gain in gains]) == -sign_of_mean(gains)
