import gymnasium as gym
import pytest
import torch
from torchrl.collectors import Collector
from torchrl.envs import Compose, GymWrapper, SerialEnv, StepCounter, ToTensorImage, TransformedEnv
from toys import Lamps, lamp_victim
from worker_envs import transformed_lamps, wrapped_lamps

import adversarial_gym as ag


def is_brightened_once(images):
    return bool(((images.flatten(-3).amin(-1) == 128) & (images.flatten(-3).amax(-1) == 141)).all())


@pytest.mark.parametrize("make_env", [wrapped_lamps, transformed_lamps])
@pytest.mark.parametrize("workers", [0, 2])
def test_collectors_only_ever_see_attacked_frames(make_env, workers):
    where = {"backend": "process", "num_collectors": workers, "sync": True} if workers else {}
    collector = Collector(make_env, frames_per_batch=16, total_frames=16, **where)
    (data,) = (batch.clone() for batch in collector)
    collector.shutdown()
    assert data["next", "done"].any()
    assert is_brightened_once(data["observation"])
    assert is_brightened_once(data["next", "observation"])


def test_a_batched_env_with_partial_resets():
    makers = [lambda n=n: GymWrapper(Lamps(length=n)) for n in (2, 3)]
    env = TransformedEnv(SerialEnv(2, makers), Compose(StepCounter()))
    env.append_transform(ag.AdversarialTransform("brightness"))
    env.check_env_specs()
    data = env.rollout(8, break_when_any_done=False)
    assert is_brightened_once(data["observation"])
    assert is_brightened_once(data["next", "observation"])
    assert torch.allclose(data["attack_linf"], torch.tensor(8 / 255))


def test_float_images_after_other_transforms():
    base = gym.wrappers.TransformObservation(
        Lamps(),
        lambda image: image.transpose(1, 2, 0),
        gym.spaces.Box(0, 255, (16, 16, 3), "uint8"),
    )
    attack = ag.AdversarialTransform("brightness")
    env = TransformedEnv(GymWrapper(base), Compose(ToTensorImage(), attack))
    assert env.reset()["pixels"].min() == pytest.approx(128 / 255)
    attack.epsilon = 1 / 255
    assert env.reset()["pixels"].min() == pytest.approx(121 / 255)


def test_set_seed_repeats_a_gradient_attack():
    victim = lamp_victim(discrete=False)
    attack = ag.AdversarialTransform("mad", victim=victim, queries=2)
    env = TransformedEnv(GymWrapper(Lamps(discrete=False)), attack)
    rollouts = []
    for _ in range(2):
        env.set_seed(5)
        rollouts.append(env.rollout(3)["observation"])
    assert torch.equal(*rollouts)
    assert attack.victim_queries == 2 * 4 * 2


def test_a_missing_key_is_named():
    with pytest.raises(ag.AdversarialGymError, match="no 'camera'"):
        TransformedEnv(
            GymWrapper(Lamps()), ag.AdversarialTransform("brightness", key="camera")
        ).reset()
