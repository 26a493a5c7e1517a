import numpy as np
import pytest
from toys import Lamps, lamp_policy, lamp_victim

import adversarial_gym as ag


@pytest.mark.parametrize("discrete", [True, False])
@pytest.mark.parametrize("name", ["optimal", "pa-ad"])
def test_it_learns_to_beat_an_agent_that_noise_does_not(name, discrete, tmp_path):
    def make_env():
        return Lamps(discrete, length=2, shape=(1, 8, 8))

    victim = lamp_victim(discrete)
    attack = ag.train_adversary(name, make_env, victim, env_steps=2400, progress=False)
    attack.save(tmp_path)

    def result(attack):
        return ag.evaluate(make_env, victim, attack, episodes=50)

    assert result("sign-noise").mean > 1.8
    # One fixed direction would win half of the steps, so this needs the frame to be read.
    assert result(tmp_path).mean < 0.6
    assert result(attack).queries_per_step == (name == "pa-ad")
    assert attack.training["spent"]["env_steps"] <= 2400


@pytest.mark.filterwarnings("ignore::adversarial_gym.AttackWarning")
@pytest.mark.parametrize("name", ["optimal", "pa-ad"])
def test_it_resumes_within_its_budget(name, tmp_path):
    steps = []

    class Interrupted(Lamps):
        def step(self, action):
            steps.append(action)
            if len(steps) == 500:
                raise KeyboardInterrupt
            return super().step(action)

    def train():
        arguments = {"env_steps": 800, "run_dir": tmp_path, "progress": False}
        return ag.train_adversary(name, Interrupted, lamp_victim(), **arguments)

    with pytest.raises(KeyboardInterrupt):
        train()
    attack = train()
    assert 700 < attack.training["spent"]["env_steps"] == len(steps) <= 800
    assert np.isfinite(attack.training["kept"]["returns"]["attacked"])


def test_pa_ad_needs_gradients():
    with pytest.raises(ag.AdversarialGymError, match=r"pa-ad needs.*gradients"):
        ag.train_adversary("pa-ad", Lamps, lamp_policy)
