"""Each test keeps its error, and each interval its coverage."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from adversarial_gym.evaluation.statistics import Margins, differences, summarise
from adversarial_gym.evaluation.threshold import choose_floor

MARGINS = {
    "all or nothing": lambda rng, mean: (rng.random(128) < 0.5 + mean) - 0.5,
    "normal": lambda rng, mean: rng.normal(mean, 0.3, 128),
    "a rare disaster": lambda rng, mean: np.where(rng.random(128) < 0.2, -0.5, 0.125) + mean,
}
OUTCOMES = {
    "Gaussian": (lambda rng, size: rng.normal(50, 10, size), 50),
    "all or nothing": (lambda rng, size: 30.0 * (rng.random(size) < 0.9), 27),
    "a rare crash": (lambda rng, size: rng.normal(100, 1, size) * (rng.random(size) < 0.9), 90),
    "log-normal": (lambda rng, size: rng.lognormal(size=size), np.exp(0.5)),
}


def first_decisions(kind, mean):
    rng, found = np.random.default_rng(0), []
    for _ in range(100):
        margins = MARGINS[kind](rng, mean)
        decisions = (Margins(margins[:n], (-0.5, 0.5)).decide() for n in range(6, 129, 2))
        found.append(next(filter(None, decisions), 0))
    return np.array(found)


@pytest.mark.parametrize("kind", MARGINS)
def test_at_the_bar_it_seldom_decides_though_it_looks_again_and_again(kind):
    found = first_decisions(kind, 0)
    assert max(np.mean(found == 1), np.mean(found == -1)) <= 0.05


@pytest.mark.parametrize("kind", MARGINS)
def test_a_clear_margin_is_decided(kind):
    assert np.mean(first_decisions(kind, -0.25) == -1) > 0.95


@given(st.lists(st.integers(-5, 5), max_size=30), st.sampled_from([1e-6, 1, 1e6]))
def test_neither_the_unit_nor_the_side_matters(gains, unit):
    assert differences([-unit * gain for gain in gains]).decide() == -differences(gains).decide()


@given(st.lists(st.integers(-100, 5), min_size=1, max_size=60), st.randoms())
def test_no_decision_stands_against_the_mean_or_depends_on_the_order(margins, random):
    decision = Margins(margins, [-1, 1]).decide()
    assert decision * np.mean(margins) >= 0
    assert Margins(random.sample(margins, len(margins)), [-1, 1]).decide() == decision


def test_the_episodes_that_it_asks_for_do_decide():
    needed = int(Margins([0.1] * 6, [-1]).needed())
    assert [Margins([0.1] * n, [-1]).decide() for n in (needed // 2, needed)] == [0, 1]


@pytest.mark.parametrize("size", [6, 10, 30])
@pytest.mark.parametrize("kind", OUTCOMES)
def test_an_interval_covers(kind, size):
    rng, (draw, mean) = np.random.default_rng(1), OUTCOMES[kind]
    intervals = [summarise(draw(rng, size))["interval"] for _ in range(150)]
    assert np.mean([low <= mean <= high for low, high in intervals]) >= 0.93


def test_too_few_episodes_have_no_interval_unless_it_is_exact():
    assert summarise([1.0, 2, 3, 4, 5])["interval"] is None
    assert summarise([1, 1], is_rate=True)["interval"] == pytest.approx((0.025**0.5, 1))


@pytest.mark.parametrize(
    ("clean", "random", "blind", "floor"),
    [
        (20, -60, 10, "blind"),
        (20, -5000, 19.5, "zero"),  # it hardly needs its eyes, and a small loss is no break
        (21, -21, -21, "zero"),
        (-10, -100, -40, "blind"),
        (900, 40, 20, "random"),
    ],
)
def test_the_floor_is_the_highest_that_is_clearly_lower(clean, random, blind, floor):
    assert choose_floor([clean] * 6, [random] * 6, [blind] * 6)[0] == floor
