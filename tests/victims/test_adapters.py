import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from gymnasium.wrappers import RescaleAction, TransformObservation
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.modules import (
    GRUModule,
    OneHotCategorical,
    ProbabilisticActor,
    QValueActor,
    TanhNormal,
    ValueOperator,
)
from toys import LampReader, Lamps, lamp_policy, play

import adversarial_gym as ag

Wrapper = ag.AdversarialObservationWrapper


def channels_last(discrete):
    space = spaces.Box(0, 255, (36, 36, 3), np.uint8)
    env = TransformObservation(Lamps(discrete, 3, (3, 36, 36)), lambda x: x.T.copy(), space)
    return env if discrete else RescaleAction(env, np.float32(0), np.float32(4))


@pytest.mark.parametrize(
    ("algorithm", "discrete", "has_critic"),
    [
        (sb3.PPO, True, False),
        (sb3.PPO, False, False),
        (sb3.A2C, True, False),
        (sb3.DQN, True, True),
        (sb3.SAC, False, True),
        (sb3.TD3, False, True),
    ],
)
def test_sb3_models(algorithm, discrete, has_critic):
    env = channels_last(discrete)
    small = {"buffer_size": 10} if has_critic else {}
    model = algorithm("CnnPolicy", channels_last(discrete), seed=0, **small)
    model.policy.set_training_mode(True)
    modes = [part.training for part in model.policy.modules()]
    victim = ag.victim_from_sb3(model)
    clean = env.reset(seed=0)[0]

    def outputs(observation):
        return victim.network(torch.tensor(observation[None]).float())[0].detach().numpy()

    action = victim(clean)
    moved = {}
    for name in ("sign-noise", "pgd", "square", *["critic"] * has_critic):
        seen = Wrapper(env, name, victim=model).reset(seed=0)[0]
        moved[name] = np.abs(outputs(seen) - outputs(clean)).max()
    assert [part.training for part in model.policy.modules()] == modes
    assert min(moved[name] for name in moved if name != "sign-noise") > moved["sign-noise"]
    assert (ag.Access.CRITIC in victim.access(env.action_space)) == has_critic
    assert np.array_equal(action, model.predict(clean, deterministic=True)[0])
    executed = outputs(clean).argmax() if discrete else outputs(clean).clip(0, 4)
    assert executed == pytest.approx(action, abs=1e-5)


class Gaussian(LampReader):
    def forward(self, pixels):
        means = 3 * super().forward(pixels)
        return means, torch.full_like(means, 0.1)


def torchrl_actors():
    logits = TensorDictModule(LampReader(), ["pixels"], ["logits"])
    gaussian = TensorDictModule(Gaussian(discrete=False), ["pixels"], ["loc", "scale"])
    return [
        (QValueActor(LampReader(), in_keys=["pixels"], action_space="one-hot"), True),
        (QValueActor(LampReader(), in_keys=["pixels"], action_space="categorical"), True),
        (ProbabilisticActor(logits, ["logits"], distribution_class=OneHotCategorical), True),
        (ProbabilisticActor(gaussian, ["loc", "scale"], distribution_class=TanhNormal), False),
    ]


@pytest.mark.parametrize(("actor", "discrete"), torchrl_actors())
def test_torchrl_actors(actor, discrete):
    def mean_return(attack):
        return ag.evaluate(lambda: Lamps(discrete, 4), actor, attack, episodes=1).mean

    assert mean_return(None) > 3.9
    assert max(map(mean_return, ("pgd", "square"))) < 1


def test_a_torchrl_critic():
    class Value(nn.Module):
        def forward(self, pixels, actions):
            return LampReader(discrete=False).value(pixels, actions)[:, None]

    critic = ValueOperator(Value(), in_keys=["pixels", "action"])
    victim = ag.victim_from_torchrl(torchrl_actors()[-1][0], critic=critic)
    assert ag.evaluate(lambda: Lamps(False, 4), victim, "critic", episodes=1).mean < 1


def test_a_recurrent_torchrl_actor_carries_its_state():
    torch.manual_seed(0)
    actor = TensorDictSequential(
        TensorDictModule(LampReader(), ["pixels"], ["features"]),
        GRUModule(input_size=2, hidden_size=4, in_key="features", out_key="memory"),
        TensorDictModule(nn.Linear(4, 1), ["memory"], ["action"]),
    )
    victim = ag.victim_from_torchrl(actor)
    env = Wrapper(Lamps(discrete=False), "pgd", victim=victim)
    seen = env.reset(seed=0)[0]
    first, second = victim(seen), victim(seen)
    env.reset(seed=0)
    assert victim(seen) == first != second


class Counting:
    """A recurrent policy whose state, changed in place, is the number of its decisions."""

    def __init__(self):
        self.state = [0]

    def __call__(self, observation):
        self.state[0] += 1
        return np.array([observation.mean() / 255], np.float32)

    def victim(self):
        return ag.Victim(
            self,
            reset=lambda: setattr(self, "state", [0]),
            get_state=lambda: self.state,
            set_state=lambda state: setattr(self, "state", state),
        )


def test_probes_never_advance_a_recurrent_policy_and_episodes_reset_it():
    policy = Counting()
    env = Wrapper(Lamps(False, length=3), "square", victim=policy.victim(), queries=5)
    for _ in range(2):
        play(env, policy)
        assert policy.state == [3]


def test_a_wrapper_does_not_probe_a_recurrent_policy_that_gives_only_a_reset():
    victim = ag.Victim(Counting(), reset=lambda: None)
    with pytest.raises(ag.AdversarialGymError, match="get_state= and set_state="):
        Wrapper(Lamps(False), "square", victim=victim)


def test_a_sampling_module_repeats_with_the_seed():
    reader = LampReader()
    reader.gain.data.fill_(0.02)
    victim = ag.victim_from_module(reader, "logits", sample=True)
    first, again = (ag.evaluate(Lamps, victim, "mad", episodes=2).returns for _ in range(2))
    assert first == again
    assert 0 < sum(first) < ag.evaluate(Lamps, victim, episodes=2).mean * 2 < 40


def raises(observation):
    raise KeyError("pixels")


@pytest.mark.parametrize(
    ("policy", "discrete", "message"),
    [
        (raises, True, r"\(raises\) raised KeyError"),
        (lambda o: np.array([np.nan]), False, "<lambda>.*NaN"),
        (lambda o: np.zeros(3), False, r"<lambda>.*shape \(3,\)"),
        (lambda o: 2, True, r"<lambda>.*not one of Discrete\(2\)"),
        (lambda o: (np.zeros(1), None), False, r"\(action, state\)"),
        (LampReader(), True, "LampReader.*victim_from_module"),
        (ag.victim_from_module(LampReader(), "logits", preprocess=lambda x: x / 0), True, "NaN"),
    ],
)
def test_a_faulty_policy_is_named(policy, discrete, message):
    with pytest.raises(ag.AdversarialGymError, match=message):
        ag.evaluate(lambda: Lamps(discrete), policy, episodes=1)
    with pytest.raises(ag.AdversarialGymError, match=message):
        ag.train_seba(lambda: Lamps(discrete), policy, env_steps=200, progress=False)


@pytest.mark.filterwarnings("ignore::adversarial_gym.AttackWarning")
def test_a_batched_callable_can_come_beside_the_plain_one():
    sizes = []

    def batched(batch):
        sizes.append(len(batch))
        return [lamp_policy(each) for each in batch]

    victim = ag.Victim(lamp_policy, batched=batched)
    ag.train_seba(Lamps, victim, env_steps=400, seed=0, progress=False)
    assert max(sizes) == 32
