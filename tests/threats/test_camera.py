import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import FrameStackObservation
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack
from toys import LampReader, Lamps, largest_change, play

import adversarial_gym as ag


def stacked(channels, frames, flat=False, padding="reset"):
    env = FrameStackObservation(
        Lamps(length=6, shape=(channels, 16, 16)), frames, padding_type=padding
    )
    return gym.wrappers.ReshapeObservation(env, (frames * channels, 16, 16)) if flat else env


def assert_each_frame_is_attacked_once(stacks, frames):
    stacks = np.reshape(stacks, (len(stacks), frames, -1))
    np.testing.assert_array_equal(stacks[1:, :-1], stacks[:-1, 1:])


@pytest.mark.parametrize("probability", [1, 0.5])
@pytest.mark.parametrize("padding", ["reset", "zero"])
@pytest.mark.parametrize(
    ("channels", "frames", "flat"),
    [(3, 3, False), (3, 3, True), (1, 4, True), (1, 3, True), (1, 6, True)],
)
def test_a_frame_is_the_same_in_every_stack(channels, frames, flat, padding, probability):
    options = {"threat": "camera", "probability": probability}
    env = ag.AdversarialObservationWrapper(
        stacked(channels, frames, flat, padding), "sign-noise", **options
    )
    seen, clean = play(env)[0], play(stacked(channels, frames, flat, padding))[0]
    assert_each_frame_is_attacked_once(seen, frames)
    assert largest_change(seen, clean) == 8
    *older, newest = seen[0].reshape(frames, -1)
    assert all(np.array_equal(each, newest * (padding == "reset")) for each in older)


def test_without_a_stack_it_is_the_usual_attack():
    camera, usual = (
        play(ag.AdversarialObservationWrapper(Lamps(), "sign-noise", threat=threat))[0]
        for threat in ("camera", "observation")
    )
    np.testing.assert_array_equal(camera, usual)


def test_many_envs_each_keep_their_own_frames_across_episodes():
    venv = VecFrameStack(DummyVecEnv([lambda n=n: Lamps(length=n) for n in (3, 5)]), 2)
    venv = ag.AdversarialVecEnv(venv, "sign-noise", threat="camera")
    before = venv.reset()
    for _ in range(12):
        after, _, dones, infos = venv.step(np.zeros(2, int))
        for row, done in enumerate(dones):
            last = infos[row]["terminal_observation"] if done else after[row]
            np.testing.assert_array_equal(last[:3], before[row][3:])
            assert not (done and after[row][:3].any())
        before = after


@pytest.mark.filterwarnings("ignore::adversarial_gym.AttackWarning")
def test_an_agent_that_reads_an_older_frame_is_out_of_a_cameras_reach():
    class Late(Lamps):
        """It pays for the side of the frame before."""

        def step(self, action):
            reward, self.before = float(action == getattr(self, "before", self.side)), self.side
            observation, _, *rest = super().step(0)
            return observation, reward, *rest

    def make_env():
        return FrameStackObservation(Late(), 2)

    victim = ag.victim_from_module(
        LampReader(), "logits", preprocess=lambda x: x[:, 0] + 0 * x[:, 1]
    )
    whole, camera = (
        ag.evaluate(make_env, victim, "pgd", queries=4, episodes=1, threat=threat).mean
        for threat in ("observation", "camera")
    )
    assert (whole, camera >= 19) == (0, True)


@pytest.mark.filterwarnings("ignore::adversarial_gym.AttackWarning")
def test_seba_learns_at_the_camera():
    victim = ag.victim_from_module(LampReader(), "logits", preprocess=lambda x: x[:, -1])
    config, seen = ag.SEBAConfig(rounds=3, discriminator=False), []
    options = {"env_steps": 400, "victim_queries": 7000, "threat": "camera", "progress": False}
    attack = ag.train_seba(lambda: stacked(3, 2), victim, config=config, **options)
    options = {"threat": "camera", "watch": lambda env, observation: seen.append(observation)}
    assert ag.evaluate(lambda: stacked(3, 2), victim, attack, **options).mean < 4.5
    assert_each_frame_is_attacked_once(seen[:6], 2)
    assert attack.training["settings"]["threat"] == "camera"


def test_a_stack_with_its_newest_frame_first_is_refused():
    env = gym.wrappers.TransformObservation(stacked(3, 3), lambda x: x[::-1], None)
    with pytest.raises(ag.AdversarialGymError, match="newest first"):
        play(ag.AdversarialObservationWrapper(env, "sign-noise", threat="camera"))
