from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from gymnasium.wrappers import FrameStackObservation
from toys import Hinted, Lamps, hint_policy, lamp_policy, lamp_victim, play, untrained

import adversarial_gym as ag

pytestmark = pytest.mark.filterwarnings("ignore::adversarial_gym.AttackWarning")
train = partial(ag.train_adversary, "clone", env_steps=200, progress=False)
SMALL = (1, 4, 4)


def steering():
    return ag.Victim(lamp_victim(discrete=False).batched_policy, batched=True)


def pixels(attack):
    return np.stack(play(ag.AdversarialObservationWrapper(Lamps(shape=SMALL), attack))[0])


def test_it_finds_a_faint_corner_that_the_controls_miss_and_serves_other_budgets():
    attack = train(Hinted, hint_policy, epsilon=4 / 255)
    evaluate = partial(ag.evaluate, Hinted, hint_policy, episodes=3)
    assert evaluate("brightness", epsilon=2 / 255).mean == 10
    for levels in (2, 16):
        result = evaluate(attack, epsilon=levels / 255)
        assert result.mean < 4
        assert (round(255 * result.linf), result.queries_per_step) == (levels, 0)


def test_the_shortest_run_fits_an_agent_that_has_an_action_that_it_never_takes():
    def make_env():
        env = Lamps()
        env.action_space = Discrete(3)
        return env

    attack = train(make_env, lamp_policy)
    assert ag.evaluate(make_env, lamp_policy, attack, episodes=2).mean < 2  # of 20


def test_it_beats_a_continuous_agent_at_the_camera():
    def make_env():
        return FrameStackObservation(Lamps(discrete=False, shape=(4, 4)), 2)

    newest = steering().batched_policy
    victim = ag.Victim(lambda stacks: newest(stacks[:, -1:]), batched=True)
    attack = train(make_env, victim, threat="camera")
    assert ag.evaluate(make_env, victim, attack, threat="camera", episodes=2).mean < 9  # of 20


def test_it_beats_an_agent_with_chunks():
    class Slow(Lamps):
        def _draw(self):
            self.frame = self.frame if self.time % 2 else super()._draw()
            return self.frame

    make_env = partial(Slow, shape=SMALL)
    victim = ag.Victim(lambda image: [lamp_policy(image)] * 2, chunk=2)
    assert ag.evaluate(make_env, victim, episodes=2).mean == 20
    assert ag.evaluate(make_env, victim, train(make_env, victim), episodes=2).mean < 5


def test_it_beats_a_recurrent_agent_and_leaves_its_memory_alone():
    steps = [0]

    def policy(image):
        steps[0] += 1
        assert steps[0] <= 20
        return lamp_policy(image)

    def set_state(value):
        steps[0] = value

    victim = ag.Victim(
        policy, reset=lambda: set_state(0), get_state=lambda: steps[0], set_state=set_state
    )
    make_env = partial(Lamps, shape=SMALL)
    assert ag.evaluate(make_env, victim, train(make_env, victim), episodes=2).mean < 5


@pytest.mark.parametrize("target", [ag.Target(action=1), ag.Target(dimension=0, low=-1, high=-0.3)])
def test_it_steers_to_a_target(target):
    make_env = partial(Lamps, discrete=target.action is not None, shape=SMALL)
    victim = lamp_policy if target.action else steering()
    attack = train(make_env, victim, target=target)
    assert min(ag.evaluate(make_env, victim, attack, target=target, episodes=2).on_target) >= 0.9


def test_a_resumed_run_keeps_its_budgets_and_equals_a_whole_one_once_saved(tmp_path):
    queries = []

    def policy(image):
        queries.append(None)
        if len(queries) == 800:
            raise KeyboardInterrupt
        return lamp_policy(image)

    make_env, sizes = partial(Lamps, shape=SMALL), {"env_steps": 240, "victim_queries": 900}
    whole = train(make_env, lamp_policy, **sizes)
    run = partial(train, make_env, policy, run_dir=tmp_path / "run", count_lost_work=False)
    with pytest.raises(KeyboardInterrupt):
        run(**sizes)
    (resumed := run(env_steps=None)).save(tmp_path / "out")
    assert resumed.training["spent"] == whole.training["spent"]
    assert 880 < resumed.training["spent"]["victim_queries"] <= 900
    with torch.inference_mode():
        assert np.array_equal(pixels(tmp_path / "out"), pixels(whole))


def test_an_agent_that_ignores_its_image_leaves_a_warning():
    with pytest.warns(ag.AttackWarning, match="may be a weak attack"):
        train(partial(Lamps, shape=SMALL), lambda image: 0, victim_queries=500)


def test_mistakes_are_named():
    with pytest.raises(ag.AdversarialGymError, match="too few"):
        train(Lamps, lamp_policy, victim_queries=200)
    with pytest.raises(ag.AdversarialGymError, match="neither a target"):
        ag.train_adversary("optimal", Lamps, lamp_policy, target=ag.Target(action=0))
    with pytest.raises(ag.AdversarialGymError, match="trained for 3 outputs"):
        ag.evaluate(Lamps, lamp_policy, untrained("clone", actions=3), episodes=1)
