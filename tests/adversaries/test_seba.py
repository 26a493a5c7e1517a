import json
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from toys import Lamps, lamp_policy, lamp_victim, play

import adversarial_gym as ag
from adversarial_gym.adversaries.best_checkpoint import BestCheckpoint
from adversarial_gym.adversaries.seba.paper import SEBATrainer
from adversarial_gym.adversaries.seba.shadow_policy import evenly
from adversarial_gym.runtime.run_directory import RunDirectory
from adversarial_gym.spaces.actions import action_codec

quick = pytest.mark.filterwarnings("ignore::adversarial_gym.AttackWarning")
QUICK = {"env_steps": 400, "victim_queries": 1000, "progress": False}


class Spy:
    """Counts calls independently of the trainer, and can interrupt it."""

    def __init__(self, interrupt_at=None):
        self.queries, self.envs, self.interrupt_at = 0, [], interrupt_at

    def make_env(self):
        self.envs.append(Lamps())
        return self.envs[-1]

    def policy(self, observation):
        self.queries += 1
        if self.queries == self.interrupt_at:
            raise KeyboardInterrupt
        return lamp_policy(observation)

    @property
    def steps(self):
        return sum(env.steps_taken for env in self.envs)


def pixels(attack):
    return np.stack(play(ag.AdversarialObservationWrapper(Lamps(), attack))[0])


# One pattern for all frames leaves about 10. Going below that takes the shadow policy.
@pytest.mark.parametrize(("discrete", "queries", "most"), [(True, 16_000, 5), (False, 12_000, 8)])
def test_it_learns_to_beat_an_agent_that_a_control_leaves_standing(discrete, queries, most):
    def make_env():
        return Lamps(discrete)

    policy = ag.Victim(lamp_victim(discrete).batched_policy, batched=True)
    attack = ag.train_seba(
        make_env, policy, env_steps=1000, victim_queries=queries, seed=1, progress=False
    )
    result = ag.evaluate(make_env, policy, attack)
    assert ag.evaluate(make_env, policy, "block-pattern").mean > 18
    assert result.mean < most
    assert result.queries_per_step == 0


@quick
def test_the_printed_objective_lowers_its_critics_estimate(monkeypatch):
    update, values = SEBATrainer.update_generator, []

    def repeatedly(self, batch, states):
        images, nets = self.images(batch["clean"]), self.networks
        actions = self.problem.ask(batch["clean"], batch["extras"])
        monkeypatch.setattr(self.problem, "ask", lambda *_: actions)
        for _ in range(30):
            attacked = self.attacked(nets.scene(images), self.generate(images))
            values.append(nets.critic(attacked, batch["extras"], actions).mean().item())
            update(self, batch, states)
        raise KeyboardInterrupt

    monkeypatch.setattr(SEBATrainer, "update_generator", repeatedly)
    config = ag.SEBAConfig(discriminator=False)
    with pytest.raises(KeyboardInterrupt):
        ag.train_seba(Lamps, lamp_policy, objective="paper", config=config, **QUICK)
    assert values[-1] < values[0] - 0.02


@quick
@pytest.mark.parametrize("perturbed", [True, False])
def test_the_critic_sees_attacked_states_unless_that_is_ablated(tmp_path, perturbed):
    config = ag.SEBAConfig(perturb_stage_one=perturbed)
    ag.train_seba(Lamps, lamp_policy, objective="paper", config=config, run_dir=tmp_path, **QUICK)
    rows = RunDirectory(tmp_path, "", {}).load("replay/2")["rows"]
    assert torch.equal(rows["image"], rows["clean"]) != perturbed


def test_the_discriminator_makes_the_attack_smoother():
    def roughness(discriminator):
        config = ag.SEBAConfig(discriminator=discriminator)
        options = {"env_steps": 400, "victim_queries": 4_000, "config": config, "progress": False}
        attack = ag.train_seba(lambda: Lamps(discrete=False), lamp_victim(False), **options)
        return np.abs(np.diff(pixels(attack).astype(int), axis=2)).mean()

    assert roughness(True) < roughness(False)


@quick
@pytest.mark.parametrize("objective", ["shadow-policy", "paper"])
@pytest.mark.parametrize(("steps", "queries"), [(200, 300), (333, 1234), (601, 902)])
def test_both_budgets_hold_and_are_reported(objective, steps, queries):
    spy = Spy()
    budgets = {"env_steps": steps, "victim_queries": queries}
    attack = ag.train_seba(spy.make_env, spy.policy, **budgets, objective=objective, progress=False)
    assert attack.training["spent"] == {"env_steps": spy.steps, "victim_queries": spy.queries}
    assert 0.9 * steps < spy.steps <= steps
    assert 0.85 * queries < spy.queries <= queries


@quick
def test_a_seed_repeats_a_run_and_saving_changes_no_pixel(tmp_path, capsys):
    before = torch.get_rng_state()
    first, again, other = (ag.train_seba(Lamps, lamp_policy, seed=n, **QUICK) for n in (1, 1, 2))
    first.save(tmp_path)
    assert np.array_equal(pixels(again), pixels(tmp_path))
    assert not np.array_equal(pixels(other), pixels(tmp_path))
    assert torch.equal(before, torch.get_rng_state())
    assert capsys.readouterr().out == ""


@quick
@pytest.mark.parametrize("interrupt_at", [10, 500, 930])
def test_it_resumes_after_ctrl_c_within_the_same_budgets(tmp_path, interrupt_at):
    spy = Spy(interrupt_at)
    with pytest.raises(KeyboardInterrupt):
        ag.train_seba(spy.make_env, spy.policy, run_dir=tmp_path, **QUICK)
    attack = ag.train_seba(spy.make_env, spy.policy, run_dir=tmp_path, **QUICK)
    assert spy.steps <= 400
    assert spy.queries <= attack.training["spent"]["victim_queries"] <= 1000
    rounds = [json.loads(line)["round"] for line in (tmp_path / "metrics.jsonl").open()]
    assert rounds == list(range(len(rounds)))

    steps = spy.steps
    finished = ag.train_seba(spy.make_env, spy.policy, run_dir=tmp_path, **QUICK)
    assert spy.steps == steps
    assert np.array_equal(pixels(finished), pixels(attack))


@quick
def test_it_resumes_after_a_kill_and_charges_the_lost_work(tmp_path):
    script = f"""
        import os, toys, adversarial_gym as ag
        step = toys.Lamps.step
        def doomed(self, action):
            if self.steps_taken == 229:
                os.kill(os.getpid(), 9)
            return step(self, action)
        from adversarial_gym.learning.loop import Trainer
        train = Trainer.train
        # Only once the run has identified its env, which must stay the same.
        Trainer.train = lambda *x: (setattr(toys.Lamps, "step", doomed), train(*x))
        ag.train_seba(toys.Lamps, toys.lamp_policy, run_dir={str(tmp_path)!r}, **{QUICK})
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    assert subprocess.run(command, cwd=Path(__file__).parents[1]).returncode == -signal.SIGKILL
    spy = Spy()
    attack = ag.train_seba(spy.make_env, lamp_policy, run_dir=tmp_path, **QUICK)
    assert attack.training["spent"]["env_steps"] == 230 + spy.steps <= 400


@quick
def test_a_resumed_run_refuses_other_settings_or_another_agent(tmp_path):
    ag.train_seba(Lamps, lamp_policy, run_dir=tmp_path, **QUICK)
    with pytest.raises(ag.AdversarialGymError, match="epsilon was"):
        ag.train_seba(Lamps, lamp_policy, run_dir=tmp_path, epsilon=4 / 255, **QUICK)
    with pytest.raises(ag.AdversarialGymError, match="another agent"):
        ag.train_seba(Lamps, lambda image: 1 - lamp_policy(image), run_dir=tmp_path, **QUICK)


@quick
def test_a_policy_with_its_own_randomness_can_resume(tmp_path):
    rng = np.random.default_rng(0)

    def policy(image):
        return lamp_policy(image) ^ int(rng.random() < 0.2)

    runs = [ag.train_seba(Lamps, policy, run_dir=tmp_path, **QUICK) for _ in range(2)]
    assert runs[0].training == runs[1].training


@quick
def test_a_float_image_in_a_dict_and_a_recurrent_policy():
    space = spaces.Dict(camera=spaces.Box(-1, 1, (16, 16, 3)), gear=spaces.Discrete(3))
    state, counts = [0], []

    def make_env():
        def convert(image):
            return {"camera": (image.T / 127.5 - 1).astype(np.float32), "gear": 2}

        return TransformObservation(Lamps(), convert, space)

    def policy(observation):
        assert observation in space
        assert observation["gear"] == 2
        state[0] += 1
        counts.append(state[0])
        return lamp_policy(observation["camera"].T)

    victim = ag.Victim(
        policy,
        reset=lambda: state.__setitem__(0, 0),
        get_state=lambda: state[0],
        set_state=lambda value: state.__setitem__(0, value),
    )
    attack = ag.train_seba(make_env, victim, **QUICK)
    assert max(counts) == 20  # an episode's length
    assert 0 < ag.evaluate(make_env, victim, attack, episodes=1).linf <= np.float32(8 / 255)


def test_an_attack_that_did_nothing_says_so():
    with pytest.warns(ag.AttackWarning, match="may be a weak attack"):
        ag.train_seba(Lamps, lambda image: 0, **QUICK)


def test_the_best_generator_is_kept_and_a_later_one_wins_a_tie():
    champion, network = BestCheckpoint(clean_return=800), torch.nn.Linear(1, 1)
    for index, attacked_return in enumerate([300, 1.0, 2.0, 3.0, 90], 1):
        network.bias.data.fill_(index)
        champion.challenge(network, attacked_return, index)
    assert champion.weights["bias"] == champion.round == 3


def test_one_lucky_window_does_not_keep_an_early_generator():
    champion, network = BestCheckpoint(clean_return=60), torch.nn.Linear(1, 1)
    for index, attacked_return in enumerate([40, 0, 30, 12, 20, 2, 9, 3], 1):
        champion.challenge(network, attacked_return, index)
    assert champion.round == 8
    assert champion.recent_damage() == pytest.approx(51 / 60)


def test_an_attack_that_grows_weaker_is_not_taken_for_luck():
    champion, network = BestCheckpoint(clean_return=200), torch.nn.Linear(1, 1)
    for index, attacked_return in enumerate([0.7, 0.8] * 3 + [3, 9, 2, 8, 3, 2], 1):
        champion.challenge(network, attacked_return, index)
    assert champion.round == 6


@quick
def test_no_generator_is_judged_from_a_start_that_it_has_trained_on():
    seeds = []

    class Recorded(Lamps):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    ag.train_seba(Recorded, lamp_policy, **QUICK)
    assert len(set(seeds)) == len(seeds) > 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"make_env": Lamps()}, "function that builds"),
        ({"policy": "cheetah-run"}, "must be a callable"),
        ({"env_steps": 10}, "at least 200"),
        ({"env_steps": 1000, "victim_queries": 1000}, "too few"),
        ({"objective": "eq3"}, "objective must be"),
        ({"epsilon": 8}, "did you mean 8/255"),
        ({"seed": -1}, "seed must be"),
        ({"device": "gpu"}, "device='gpu'"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    with pytest.raises(ag.AdversarialGymError, match=message):
        ag.train_seba(**{"make_env": Lamps, "policy": lamp_policy, **arguments})


@quick
def test_it_starts_from_the_control_that_does_most_harm():
    def policy(observation):  # right only in its own light
        return lamp_policy(observation) ^ int(observation.mean() < 119.5)

    attack = ag.train_seba(Lamps, policy, env_steps=600, victim_queries=900, progress=False)
    assert ag.evaluate(Lamps, policy, "darkness").mean == 0
    assert ag.evaluate(Lamps, policy, attack).mean == 0


@quick
def test_a_control_that_was_lucky_once_is_not_kept():
    class Unlucky(Lamps):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, reward * (not 40 < self.steps_taken <= 80), *rest  # its window

    attack = ag.train_seba(Unlucky, lamp_policy, env_steps=560, victim_queries=840, progress=False)
    assert attack.training["kept"]["window"] == 40
    assert attack.training["kept"]["round"] > 0


def test_frames_are_weighed_evenly_only_for_continuous_actions():
    gradients = torch.tensor([[3.0, 0], [0, 4]])
    weighed = [evenly(gradients, action_codec(Lamps(each).action_space)) for each in (True, False)]
    torch.testing.assert_close(weighed, [gradients / 5, torch.eye(2) / 2**0.5])
