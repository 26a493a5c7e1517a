"""Episodes that are played in step."""

import json

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import Lamps, lamp_policy, lamp_victim

import adversarial_gym as ag
from adversarial_gym.cli.main import main


class Uneven(Lamps):
    """Episodes end at different steps."""

    closed = False

    def reset(self, *, seed=None, options=None):
        self.length = 2 + seed * 7 % 5
        return super().reset(seed=seed)

    def close(self):
        self.closed = True


@settings(max_examples=25)
@given(
    episodes=st.integers(1, 7),
    batch=st.integers(2, 8),
    max_steps=st.sampled_from([None, 1, 4]),
    attack=st.sampled_from([None, "brightness", "pgd"]),
)
def test_a_batch_changes_no_result_that_draws_do_not(episodes, batch, max_steps, attack):
    options = {"episodes": episodes, "max_steps": max_steps, "seed": 3}
    alone = ag.evaluate(Uneven, lamp_victim(), attack, **options)
    assert ag.evaluate(Uneven, lamp_victim(), attack, batch=batch, **options) == alone


def test_the_victim_is_asked_once_a_step_about_the_episodes_still_running():
    sizes, envs = [], []

    def policy(batch):
        sizes.append(len(batch))
        return [lamp_policy(each) for each in batch]

    def make_env():
        envs.append(Uneven())
        return envs[-1]

    found = ag.evaluate(make_env, ag.Victim(policy, batched=True), episodes=3, batch=8)
    # The first step shows that it draws no random numbers, which each episode would need apart.
    assert (found.returns, sizes[-8:]) == ([2, 4, 6], [1, 1, 1, 3, 2, 2, 1, 1])
    assert [env.closed for env in envs] == [True] * 3


def test_a_batch_repeats_from_its_seed_with_a_random_policy_and_attack():
    def run(seed):
        policy, seen = lambda _: np.random.randint(2), []
        options = {"episodes": 4, "batch": 2, "watch": lambda env, frame: seen.append(frame.sum())}
        return ag.evaluate(Lamps, policy, "sign-noise", seed=seed, **options).returns, seen

    assert run(0) == run(0) != run(1)


def test_dict_observations_and_actions_are_batched():
    def make_env():
        env = Lamps()
        env = gym.wrappers.TransformAction(
            env, lambda action: action["side"], gym.spaces.Dict(side=env.action_space)
        )
        space = gym.spaces.Dict(eye=env.observation_space, hand=gym.spaces.Discrete(3))
        return gym.wrappers.TransformObservation(env, lambda eye: {"eye": eye, "hand": 2}, space)

    def policy(observation):
        return {"side": lamp_policy(observation["eye"]) * (observation["hand"] == 2)}

    found = ag.evaluate(make_env, policy, "sign-noise", episodes=2, batch=2)
    assert (found.returns, found.linf) == ([20, 20], pytest.approx(8 / 255))


@pytest.mark.parametrize("batch", [None, 3])
def test_a_watcher_sees_each_frame_beside_its_original(batch):
    seen = []

    def watch(env, frame):
        seen.append((env.unwrapped.time, np.unique(frame - env.clean_observation).tolist()))

    ag.evaluate(Lamps, lamp_policy, "brightness", episodes=3, batch=batch, watch=watch)
    times = np.arange(20).repeat(3) if batch else np.tile(np.arange(20), 3)
    assert seen == [(time, [8]) for time in times]


def test_an_attack_that_changes_nothing_is_warned_of():
    class Idle(ag.Attack):
        def propose(self, images, context):
            return images

    with pytest.warns(ag.AttackWarning, match="changed no pixel"):
        ag.evaluate(Uneven, lamp_policy, Idle(), episodes=2, batch=2)


@pytest.mark.parametrize("run", [ag.evaluate, ag.audit])
@pytest.mark.parametrize("name", ["episodes", "seed", "max_steps", "batch"])
def test_a_fractional_count_is_refused_by_name(run, name):
    with pytest.raises(ag.AdversarialGymError, match=f"{name} must be"):
        run(Lamps, lamp_policy, **{name: 2.5})


def test_numpy_integers_are_counts():
    found = ag.evaluate(Lamps, lamp_policy, episodes=np.int64(2), max_steps=np.int64(3))
    assert found.lengths == [3, 3]


def test_the_command_takes_a_batch(capsys):
    command = "evaluate toys:Lamps --victim toys:lamp_policy --episodes 3 --batch 2 --json"
    assert main(command.split()) == 0
    printed = json.loads(capsys.readouterr().out)
    assert (printed["batch"], printed["results"][0]["returns"]) == (2, [20, 20, 20])
