"""The bracket and the gate, on agents whose true answer is known."""

from functools import partial

import pytest
import torch
from toys import Bands, Lamps, band_policy, band_victim, lamp_policy, lamp_victim, untrained

import adversarial_gym as ag
from adversarial_gym.attacks.registry import CONTROLS

audit = partial(ag.audit, env_steps=200, workers=0, progress=False)
SHORT = partial(Bands, length=4)


def bracket(report, access="white_box"):
    ends = (report.findings[access][end] for end in ("survives", "breaks_at"))
    return tuple(end and round(255 * end) for end in ends)


@pytest.fixture(scope="module")
def report():
    return audit(SHORT, band_victim())


def test_each_access_gets_the_true_bracket(report):
    found = report.findings
    assert bracket(report) == bracket(report, "black_box") == (2, 4)
    assert [round(each["mean"]) for each in found["white_box"]["worst"]][:2] == [4, 4]
    assert [each["epsilon"] for each in found["black_box"]["worst"]] == found["epsilons"]
    assert (found["beyond"], found["failures"], found["warnings"]) == (None, [], [])
    assert all(
        found["work"]["spent"][name] <= most for name, most in found["work"]["budget"].items()
    )
    at_largest = {row["label"] for row in found["rows"] if row["epsilon"] == 8 / 255}
    assert at_largest >= {*CONTROLS, "pgd", "seba"}
    assert "clone" not in {row["label"] for row in found["rows"]}  # its gradients are good
    headline, white, *_ = str(report).splitlines()
    assert headline == (
        "The agent survives a change of up to 2/255 to each pixel, keeping a return of 4 against 4 "
        "unattacked, but breaks at 4/255."
    )
    assert "(48 episodes), and breaks at ε = 4/255, where pgd" in white


def test_a_break_is_confirmed_on_seeds_that_did_not_choose_it(report):
    broken = [row for row in report.findings["rows"] if row["confirmed"] == "breaks"]
    broken = [row for row in broken if row["label"] != "pgd queries=2"]  # which nothing chose
    look = report.findings["work"]["first_look"]
    assert broken
    assert all(sum(each["seed"] >= look for each in row["episodes"]) >= 6 for row in broken)


def test_the_gate_is_about_one_epsilon(report):
    passed = [report.passes(3.5, epsilon=levels / 255) for levels in (1, 1.5, 2, 4, 16)]
    assert passed == [True, True, True, False, False]
    assert "confirmed to miss 3.5" in report.why_not(3.5)
    assert "were not played" in report.why_not(-1, 16 / 255)
    assert "at 3/255" in report.why_not(3.5, 3 / 255)  # and not what happened at 4/255


def test_a_plain_function_is_searched_and_told_how_to_give_gradients():
    report = audit(SHORT, band_policy, epsilons=[1 / 255, 8 / 255])
    assert (bracket(report, "black_box"), report.findings["white_box"]) == ((1, 8), None)
    assert "weak evidence. Pass victim_from_module" in str(report)


def test_where_nothing_breaks_it_goes_on_unless_epsilons_were_named():
    sturdy = partial(Bands, lead=40, length=4)
    report = audit(sturdy, band_victim(), attacks=[("pgd", {"queries": 4})], episodes=2)
    assert bracket(report) == (8, None)
    assert report.findings["beyond"]["white_box"]["breaks_at"] == 32 / 255
    assert report.passes(3.5)
    named = audit(sturdy, band_victim(), attacks=["pgd"], epsilons=[8 / 255])
    assert named.findings["beyond"] is None


def test_beyond_the_range_it_narrows_a_break_and_tells_of_one_that_is_unconfirmed():
    sturdy = partial(Bands, lead=20, length=4)
    report = audit(sturdy, band_victim(), attacks=[("pgd", {"queries": 4})], episodes=2)
    assert "pgd queries=4 breaks it at 16/255" in str(report)
    report.findings["beyond"]["white_box"]["broken_by"] = None
    assert "It may well break there: pgd queries=4 at" in str(report)


def test_the_thorough_preset_plays_the_grid_and_agrees():
    options = {"attacks": ["pgd", "mad"], "epsilons": [2 / 255, 4 / 255], "episodes": 2}
    report = audit(SHORT, band_victim(), preset="thorough", **options)
    played = {(row["label"], row["epsilon"]) for row in report.findings["rows"]}
    assert played >= {(x, each) for x in ("pgd", "mad", *CONTROLS) for each in options["epsilons"]}
    assert bracket(report) == (2, 4)


def test_rich_seeds_are_no_luck_for_an_attack_that_changes_no_action():
    class Uneven(Bands):
        def pay(self, action):
            return super().pay(action) * (5 if self.start % 3 == 2 else 1)

    report = audit(Uneven, band_victim(), attacks=["pgd"], epsilons=[1 / 255], episodes=2)
    assert bracket(report) == (1, None)
    assert report.worst_return == pytest.approx(report.findings["clean"]["mean"])


def test_the_random_policy_does_not_share_the_envs_draws(report):
    assert report.findings["random"]["mean"] == pytest.approx(1, abs=0.5)


def test_a_small_budget_leaves_it_undecided_and_says_what_would_settle_it():
    report = audit(Bands, band_victim(), attacks=["pgd"], epsilons=[2 / 255], budget=0.003)
    assert bracket(report) == (None, None)
    assert "Undecided: 2/255" in str(report)
    assert "budget=0.012" in str(report)


def test_a_return_that_is_not_finite_fails_the_gate():
    class Brittle(Bands):
        def pay(self, action):
            return float("nan") if action == 4 else super().pay(action)

    def policy(observation):
        return 4 if observation.max() > 130 else band_policy(observation)

    class Four(type(Bands.action_space)):
        def sample(self, *_):
            return int(self.np_random.integers(4))

    Brittle.action_space = Four(5)
    report = audit(Brittle, policy, attacks=[], epsilons=[8 / 255])
    assert "is nan" in report.why_not(-1e9)
    assert bracket(report, "black_box")[0] is None


def test_an_agent_no_better_than_random_has_no_verdict():
    report = audit(SHORT, lambda observation: 0, attacks=[], epsilons=[8 / 255])
    assert bracket(report, "black_box") == (None, None)
    assert "not clearly better" in report.why_not(-1e9)


def test_a_failing_attack_fails_the_gate_and_the_rest_go_on():
    class Faulty(ag.Attack):
        def propose(self, images, context):
            return 1 / 0

    report = audit(SHORT, band_victim(), attacks=[Faulty(), "pgd"], epsilons=[1 / 255, 8 / 255])
    assert "division by zero" in report.why_not(0)
    assert bracket(report) == (None, 8)


def test_an_attack_that_does_nothing_is_no_evidence():
    class Idle(ag.Attack):
        def propose(self, images, context):
            return images

    report = audit(SHORT, band_policy, attacks=[Idle()], epsilons=[2 / 255])
    assert (bracket(report, "black_box"), report.passes(0)) == ((None, None), False)
    assert "changed no pixel" in str(report)


def test_controls_alone_pass_only_where_they_were_asked_for():
    report = audit(SHORT, band_policy, attacks=[], epsilons=[1 / 255])
    assert report.passes(3.5)
    assert "the untrained controls alone" in str(report)


@pytest.mark.parametrize(
    "before",
    [torch.round, torch.detach, lambda x: x.byte().float(), lambda x: x + (x - x).norm().sqrt()],
    ids=["round", "detach", "bytes", "nan"],
)
def test_dead_gradients_give_way_to_scores(before):
    report = audit(SHORT, band_victim(before), attacks=["pgd"], epsilons=[8 / 255], episodes=2)
    assert bracket(report) == (None, 8)
    assert "gradients are zero, not finite or absent" in str(report)
    assert not report.passes(3)


def test_gradients_that_point_the_wrong_way_give_way_to_scores():
    backwards = band_victim(lambda x: 2 * x.detach() - x)
    report = audit(SHORT, backwards, attacks=["pgd"], epsilons=[4 / 255])
    assert bracket(report) == (None, 4)


def test_a_stochastic_agent_gets_longer_looks():
    reader = band_victim().module
    reader.gain.data.fill_(0.4)
    victim = ag.victim_from_module(reader, "logits", sample=True)
    report = audit(Bands, victim, attacks=["pgd"], epsilons=[8 / 255])
    assert (report.findings["work"]["first_look"], bracket(report)) == (12, (None, 8))


def test_a_users_own_attacks_take_part_and_keep_their_names():
    class Tilt(ag.Attack):
        def propose(self, images, context):
            return images + context.epsilon * torch.linspace(-9, 9, 16).sign()

    generator = untrained("seba")
    generator.training = {"victim": "another", "spent": {"env_steps": 7, "victim_queries": 9}}
    attacks = [Tilt(), ("pgd", {"queries": 3}), generator]
    report = audit(Lamps, lamp_victim(), attacks=attacks, epsilons=[8 / 255])
    rows = {row["label"]: row for row in report.findings["rows"]}
    assert report.findings["black_box"]["broken_by"]["attack"] == "Tilt"
    assert rows["pgd queries=3"]["queries_per_step"] == 3
    assert rows["seba"]["training"]["env_steps"] == 7
    assert "at 8/255 against another" in str(report)


def test_an_episode_that_runs_on_is_cut_and_counted():
    class UntilFiveHits(Bands):
        def step(self, action):
            self.time += action == self.band
            return self.draw(), -1.0, bool(self.time == 5), False, {}

    attacks = [("pgd", {"queries": 2})]
    report = audit(UntilFiveHits, band_victim(), attacks=attacks, epsilons=[8 / 255], episodes=2)
    (row,) = (row for row in report.findings["rows"] if row["white_box"])
    assert {(each["length"], each["cut"]) for each in row["episodes"]} == {(100, True)}
    assert "were cut after 100 steps" in str(report)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epsilons": [8]}, "8/255"),
        ({"epsilons": []}, "values of epsilon"),
        ({"epsilons": 0.03}, "must be a list"),
        ({"attacks": ["pgd"]}, "access allows"),
        ({"attacks": ["sqare"]}, "Did you mean 'square'"),
        ({"attacks": [("steer", {"querys": 1})]}, "querys"),
        ({"attacks": [7]}, "Each attack is"),
        ({"trained": "pong"}, "must be a list"),
        ({"trained": None, "attacks": [7]}, "Each attack is"),
        ({"trained": ["sign-noise"]}, "not a trained attack"),
        ({"trained": [untrained("pa-ad")]}, "access allows"),
        ({"ray": True}, "at least one worker"),
        ({"preset": "slow"}, "thorough"),
        ({"threat": "lens"}, "camera"),
        ({"batch": 0}, "batch must be"),
        ({"budget": 0}, "above 0"),
        ({"episodes": 1}, "from 2"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(ag.AdversarialGymError, match=message):
        audit(Lamps, lamp_policy, **options)


def test_the_generator_that_was_trained_ahead_plays_on_what_was_kept_for_it():
    rows = audit(partial(Bands, length=8), band_victim(), env_steps=400, budget=0.06).findings[
        "rows"
    ]
    assert "seba" in {row["label"] for row in rows}
