import numpy as np
import pytest
import torch
from gymnasium import spaces
from toys import LampReader, Lamps, lamp_policy, lamp_victim, play

import adversarial_gym as ag
from adversarial_gym.victims.gradients import unsaturate


class Applied(torch.nn.Module):
    def __init__(self, module, function):
        super().__init__()
        self.module, self.function = module, function

    def forward(self, pixels):
        return self.function(self.module(pixels))


@pytest.mark.parametrize("name", ["pgd", "cw", "mad", "critic"])
@pytest.mark.parametrize("scale", [1e-4, 1e3])
def test_neither_tiny_q_gaps_nor_saturated_logits_blunt_a_gradient_attack(name, scale):
    reader = LampReader()
    victim = ag.Victim(lamp_policy, network=lambda x: scale * reader(x), critic=reader)
    env = ag.AdversarialObservationWrapper(Lamps(length=5), name, victim=victim)
    assert sum(play(env, victim)[1]) == 0


SQUASHES = {
    "tanh": lambda x: x.tanh(),
    "clip": lambda x: x.clamp(-1, 1),
    "rescaled sigmoid": lambda x: 2 * x.sigmoid() - 1,
}


@pytest.mark.parametrize("name", ["pgd", "apgd", "cw", "mad"])
@pytest.mark.parametrize("squash", SQUASHES)
def test_an_action_deep_in_its_bound_does_not_blunt_a_gradient_attack(name, squash):
    reader = LampReader()
    victim = ag.victim_from_module(
        Applied(reader, lambda x: SQUASHES[squash](1000 * x[:, 1:])), "actions"
    )
    env = ag.AdversarialObservationWrapper(Lamps(False, length=5), name, victim=victim)
    assert sum(play(Lamps(False, length=5), victim)[1]) == 5
    assert sum(play(env, victim)[1]) <= 0


@pytest.mark.parametrize("squash", SQUASHES)
def test_a_steep_action_that_is_out_of_reach_does_not_drown_the_others(squash):
    def make_env():
        env = Lamps(False, length=5)
        env.action_space = spaces.Box(-1, 1, (2,), np.float32)
        return env

    def steer_and_grip(pixels):
        grip = SQUASHES[squash](
            1000 * (pixels[:, :, ::2] - pixels[:, :, 1::2] + 99).mean((1, 2, 3))
        )
        return torch.cat([LampReader(False)(pixels), grip[:, None]], 1)

    victim = ag.victim_from_module(Applied(torch.nn.Identity(), steer_and_grip), "actions")
    assert ag.evaluate(make_env, victim, "pgd", episodes=1, workers=0).mean < 1  # of 5


def test_a_speed_limit_that_is_far_off_leaves_a_gradient_its_sign():
    speed = torch.tensor([[0.01, 0.0]], requires_grad=True)
    limited = unsaturate(lambda: speed * (1 / speed.norm(dim=1, keepdim=True)).clamp(max=1))
    assert torch.autograd.grad(limited[0, 0], speed)[0][0, 0] > 0.5


def test_probabilities_serve_as_scores():
    def probabilities(observation):
        return (4 * LampReader()(torch.tensor(observation[None]).float())).softmax(1)[0]

    victim = ag.Victim(lamp_policy, scores=probabilities)
    env = ag.AdversarialObservationWrapper(Lamps(length=3), "square", victim=victim)
    assert sum(play(env, victim)[1]) == 0


def test_a_noisy_policy_does_not_mislead_a_search():
    inner = lamp_victim(discrete=False)

    def noisy(observation):
        return 0.5 * inner(observation) + 0.15 * np.random.randn(1)

    env = ag.AdversarialObservationWrapper(Lamps(False, length=4), "square", victim=noisy)
    assert np.mean(play(env, inner)[1]) < 0.5


def test_a_network_that_passes_no_gradient_is_refused():
    victim = ag.Victim(lamp_policy, network=torch.no_grad()(LampReader()))
    with pytest.raises(ag.AdversarialGymError, match="no gradient"):
        ag.AdversarialObservationWrapper(Lamps(), "pgd", victim=victim).reset()


def test_a_black_box_attack_cannot_reach_gradients():
    class Sneaky(ag.Attack):
        needs = ag.Access.ACTIONS

        def propose(self, images, context):
            return context.network(images)

    with pytest.raises(ag.AdversarialGymError, match="does not declare"):
        ag.AdversarialObservationWrapper(Lamps(), Sneaky(), victim=lamp_victim()).reset()


@pytest.mark.parametrize("name", ["pgd", "square"])
def test_queries_can_be_set_and_are_checked(name):
    env = ag.AdversarialObservationWrapper(Lamps(), name, victim=lamp_victim(), queries=5)
    assert env.reset()[1]["attack_queries"] == 5
    with pytest.raises(ValueError, match="queries must be"):
        ag.load_attack(name, queries=1)
