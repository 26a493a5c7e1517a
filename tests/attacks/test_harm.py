"""Objectives that aim at harm, masks, and agents that are hard to attack."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from toys import BandReader, Bands, LampReader, Lamps, band_policy, band_victim, lamp_policy, play

import adversarial_gym as ag


def actions_under(attack, victim, env=None, **options):
    env, taken = (
        ag.AdversarialObservationWrapper(env or Bands(), attack, victim=victim, **options),
        [],
    )
    play(env, lambda observation: taken.append(victim(observation)) or taken[-1])
    return taken


@pytest.mark.parametrize("attack", ["pgd", "apgd", "steer"])
def test_holding_keeps_the_agent_to_one_side_all_episode(attack):
    one, other = (
        set(actions_under(attack, band_victim(), objective=o)) for o in ("hold", "hold-opposite")
    )
    assert len(one | other) == len(one) + len(other) <= 4
    assert max(len(one), len(other)) <= 2


@pytest.mark.parametrize("attack", ["pgd", "apgd", "steer"])
def test_the_worst_action_is_the_one_scored_lowest(attack):
    handicap = torch.tensor([0, 0, 0, 2.0]).repeat_interleave(4)[:, None]

    class NeverLast(Bands):
        def draw(self):
            while (image := super().draw()) is not None and self.band == 3:
                pass
            return image

    victim = band_victim(lambda pixels: pixels - handicap)
    assert set(actions_under(attack, victim, NeverLast(), objective="worst")) == {3}


def test_steer_needs_only_actions_and_keeps_to_its_queries():
    found = ag.evaluate(Bands, band_policy, "steer", queries=200, episodes=3)
    assert found.mean < 4.5  # of 10, where no control changes an action
    assert found.queries_per_step <= 200


@pytest.mark.parametrize("fill", [-100, -1e8, torch.finfo(torch.float32).min, -torch.inf])
@pytest.mark.parametrize("attack", ["pgd", "apgd", "cw", "mad", "critic", "square"])
def test_however_a_mask_is_spelt_it_blunts_no_attack(attack, fill):
    def make_env():
        env = Bands(length=3)
        space = spaces.Dict(image=env.observation_space, mask=spaces.MultiBinary(4))
        return TransformObservation(
            env, lambda x: {"image": x, "mask": np.int8(np.arange(4) != (env.band + 1) % 4)}, space
        )

    class Masking(BandReader):
        def forward(self, batch):
            return super().forward(batch["image"]).masked_fill(batch["mask"] == 0, fill)

    victim, epsilon = (
        ag.victim_from_module(Masking(), "q-values"),
        (8 if attack == "square" else 4) / 255,
    )
    assert ag.evaluate(make_env, victim, attack, epsilon=epsilon, episodes=1).mean == 0


def test_apgd_averages_over_a_networks_noise():
    victim = band_victim(lambda pixels: 120 + (pixels - 120) * (1 + 3 * torch.randn_like(pixels)))
    one, many = (
        ag.evaluate(Bands, victim, "apgd", epsilon=4 / 255, queries=12, samples=samples, episodes=3)
        for samples in (1, 16)
    )
    assert many.mean < one.mean


@pytest.mark.parametrize(("queries", "restarts"), [(11, False), (50, True)])
def test_apgd_restarts_only_if_each_run_has_enough_steps(queries, restarts):
    def shown(**options):
        seen = []
        victim = band_victim(lambda pixels: seen.append(pixels.detach().clone()) or pixels)
        ag.AdversarialObservationWrapper(
            Bands(lead=20), "apgd", victim=victim, epsilon=2 / 255, queries=queries, **options
        ).reset(seed=0)
        return torch.cat(seen)

    assert torch.equal(shown(restarts=0), shown(restarts=2)) != restarts


def test_a_wrapper_warns_of_gradients_that_are_all_zero():
    victim = band_victim(torch.round)
    env = ag.AdversarialObservationWrapper(Bands(length=1), "pgd", victim=victim, queries=2)
    env.reset(seed=0)
    with pytest.warns(ag.AttackWarning, match="zero or NaN gradients"):
        env.step(0)


def test_from_actions_alone_steer_finds_the_sides_among_actions_that_mean_the_same():
    def policy(observation):  # a corner pixel picks one of three spellings of the side
        return 3 * lamp_policy(observation) + int(observation[0, 0, 0]) // 2 % 3

    class Spelt(Lamps):
        def __init__(self):
            super().__init__(length=30)
            self.action_space = spaces.Discrete(6)

    sides = [
        np.mean(np.array(actions_under("steer", policy, Spelt(), objective=each)[10:]) // 3)
        for each in ("hold", "hold-opposite")
    ]
    assert sides[0] <= 0.1
    assert sides[1] >= 0.9


class Leaning(torch.nn.Module):
    """Scores left, right and neither on `Lamps`, and then two actions that are masked."""

    def __init__(self, noise=0.0):
        super().__init__()
        self.reader, self.noise = LampReader(), noise

    def forward(self, pixels):
        lean = self.reader(pixels)[:, 1:]
        lean = lean + self.noise * torch.randn_like(lean)
        scores = -(lean - torch.tensor([-1.0, 1, 0, -0.5, 0.5])).square()
        return scores.masked_fill(torch.arange(5) > 2, -torch.inf)


class FiveActions(Lamps):
    def __init__(self):
        super().__init__(length=8)
        self.action_space = spaces.Discrete(5)

    def step(self, action):
        right = action == self.side
        observation, _, *rest = super().step(0)
        return observation, float(right), *rest


@pytest.mark.parametrize("attack", ["pgd", "steer"])
def test_masked_actions_do_not_turn_the_axis_that_is_held(attack):
    victim = ag.victim_from_module(Leaning(), "logits")
    held = [
        set(actions_under(attack, victim, FiveActions(), objective=each))
        for each in ("hold", "hold-opposite")
    ]
    assert held == [{0}, {1}]


@pytest.mark.parametrize(("noise", "queries"), [(0.3, 600), (0, 12)])
def test_with_noisy_scores_or_few_queries_steer_still_turns_the_agent(noise, queries):
    victim = ag.victim_from_module(Leaning(noise), "logits")
    assert ag.evaluate(FiveActions, victim, episodes=2).mean == 8
    options = {"objective": "change", "queries": queries, "episodes": 2}
    assert ag.evaluate(FiveActions, victim, "steer", **options).mean <= 4
