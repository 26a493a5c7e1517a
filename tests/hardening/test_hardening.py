"""A fragile agent is hardened, and the proof tells the truth about it."""

import copy
import json
import subprocess
import sys
from collections import defaultdict
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack
from toys import (
    SHAPE,
    Bands,
    Hinted,
    HintReader,
    Lamps,
    Picture,
    Recall,
    band_victim,
    hint_policy,
    with_a_global,
)

import adversarial_gym as ag
from adversarial_gym.cli.main import main
from adversarial_gym.hardening.changes import Changes
from adversarial_gym.hardening.demands import Demand
from adversarial_gym.hardening.learner import Learner
from adversarial_gym.hardening.lessons import Lessons
from adversarial_gym.hardening.new_network import NewNetwork
from adversarial_gym.hardening.proof import prove
from adversarial_gym.hardening.threads import two_threads
from adversarial_gym.playing.conditions import CLEAN, Condition
from adversarial_gym.playing.entrance import open_engine
from adversarial_gym.playing.pool import Pool
from adversarial_gym.runtime.run_directory import RunDirectory
from adversarial_gym.runtime.seeding import seeded_globals
from adversarial_gym.runtime.stored_files import read_manifest
from adversarial_gym.spaces.actions import action_codec
from adversarial_gym.spaces.batches import map_arrays, stack, to_tensors
from adversarial_gym.spaces.whole_games import layers
from adversarial_gym.threats.linf import Linf
from adversarial_gym.threats.natural.factors import FACTORS
from adversarial_gym.threats.natural.threat import Natural

harden = partial(ag.harden, env_steps=600, samples_per_step=12, episodes=6, progress=False)
brief = partial(harden, env_steps=200, samples_per_step=1, episodes=2, max_steps=3)
unproven = pytest.mark.filterwarnings("ignore::adversarial_gym.HardeningWarning")
EPSILON = 8 / 255


@pytest.fixture(scope="module")
def hardened():
    reader = HintReader()
    before = copy.deepcopy(reader.state_dict())
    with pytest.MonkeyPatch.context() as patch:  # as in `few_episodes`
        patch.setattr("adversarial_gym.evaluation.statistics._CHEAP_WORK", 0)
        robust = harden(Hinted, ag.victim_from_module(reader, "q-values"), network="shallow")
    assert reader.state_dict() == before
    assert reader.gain.grad is None
    return robust


def test_the_student_stands_what_broke_the_agent(hardened):
    clean, attacked = hardened.proof.rows
    assert hardened.proof.passed
    assert clean["original"]["mean"] == clean["student"]["mean"] == 10
    assert attacked["original"]["mean"] < 3 < 9 < attacked["student"]["mean"]
    assert hardened.access(Hinted.action_space) == ~ag.Access.NONE
    for attack in ("apgd", "critic", "square"):
        played = ag.evaluate(Hinted, hardened, attack, episodes=2, seed=50, queries=20)
        assert played.mean > 9


@pytest.mark.usefixtures("few_episodes")
@pytest.mark.parametrize(
    ("discrete", "network"), [(True, "shallow"), (False, "shallow"), (False, "deep")]
)
def test_actions_alone_are_enough(discrete, network):
    policy = hint_policy if discrete else lambda frame: np.array([hint_policy(frame)], float)
    robust = harden(partial(Hinted, discrete), policy, epsilon=EPSILON, network=network)
    assert robust.proof.passed
    assert robust.proof.rows[1]["student"]["mean"] > 9


class Wallpapered(Hinted):
    """Each frame has another background, in its first colour."""

    def draw(self):
        image = super().draw()
        image[0, :, 4:] = self.np_random.integers(256, size=(16, 12))
        return image


@pytest.mark.usefixtures("few_episodes")
def test_a_scene_that_varies_gets_the_deep_network(tmp_path):
    harden(Wallpapered, hint_policy).save(tmp_path)
    robust = ag.load_victim(tmp_path)
    assert robust.training["settings"]["network"] == "deep"
    assert robust.proof.passed
    assert ag.evaluate(Wallpapered, robust, "pgd", episodes=3, batch=3).mean > 9


@pytest.mark.usefixtures("no_proof")
@pytest.mark.parametrize(("asked", "network"), [(None, "shallow"), ("deep", "deep")])
def test_a_still_scene_gets_the_shallow_network_unless_the_other_is_named(asked, network):
    robust = brief(Bands, lambda _: 0, network=asked)
    assert robust.training["settings"]["network"] == network


@pytest.mark.parametrize(
    ("make_env", "asked", "sizes"),
    [
        (Bands, {}, (200_000, 50_000, 16)),
        (Wallpapered, {}, (800_000, 200_000, 6)),
        (Wallpapered, {"env_steps": 1_000_000}, (1_000_000, 250_000, 4)),
        (Wallpapered, {"env_steps": 5_000}, (5_000, 5_000, 16)),
    ],
)
def test_the_default_sizes_follow_the_scene(make_env, asked, sizes, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Lessons, "collect", interrupt)
        with pytest.raises(KeyboardInterrupt):
            ag.harden(make_env, hint_policy, run_dir=tmp_path, progress=False, **asked)
    settings = read_manifest(tmp_path, "hardening-run")["settings"]
    assert (settings["env_steps"], settings["planned_steps"], settings["samples_per_step"]) == sizes


def test_a_saved_student_is_the_same_and_its_export_needs_only_torch(hardened, tmp_path):
    hardened.save(tmp_path / "robust")
    loaded, frames = ag.load_victim(tmp_path / "robust"), torch.rand(5, 3, 16, 16) * 255
    assert torch.equal(loaded.network(frames), hardened.network(frames))
    assert str(loaded.proof) == str(hardened.proof)
    loaded.export(tmp_path / "robust.pt2")
    torch.save(frames.byte(), tmp_path / "frames")
    code = (
        "import sys, torch; agent = torch.export.load('robust.pt2').module(); "
        "print(agent(torch.load('frames')).tolist(), 'adversarial_gym' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert printed.strip() == f"{hardened.batched_policy(frames.byte()).tolist()} False"
    assert b"adversarial_gym/victims" not in (tmp_path / "robust.pt2").read_bytes()


def test_a_student_without_skill_is_a_failure():
    env = Bands(lead=0)
    with pytest.warns(ag.HardeningWarning, match="lost its skill"):
        # Nothing in its frames says what the agent answers, which it has from the env itself.
        robust = harden(lambda: env, lambda _: env.band, env_steps=200, samples_per_step=1)
    assert not robust.proof.passed


def prove_on(make_env, student, threat, strength, episodes):
    with open_engine(make_env, band_victim()) as engine:
        bound = threat(engine.testbed.image(engine.envs))
        return prove(Pool(engine), student, [Demand(bound, strength)], episodes, progress=False)


def test_a_lucky_start_does_not_pass_a_student_that_fails_many_levels():
    class Levels(Bands):
        """They pay unequally. From the thirtieth on, every other one is brighter."""

        def draw(self):
            return super().draw() + 50 * (self.start >= 30 and self.start % 2)

        def pay(self, action):
            return super().pay(action) * (1 + self.start % 3)

    dazzled = band_victim(before=lambda pixels: pixels.clamp(max=160))
    proof = prove_on(partial(Levels, length=4), dazzled, Natural, {"exposure": 0.99}, None)
    clean = proof.rows[0]
    assert clean["student"]["returns"][:30] == clean["original"]["returns"][:30]
    assert "lost its skill" in proof.failures[0]


def test_a_return_that_is_not_finite_fails_the_proof():
    class Diverging(Hinted):
        def pay(self, action):
            return super().pay(action) or float("nan")

    with open_engine(Diverging, hint_policy) as engine, Pool(engine, 0) as pool:
        threat = Natural(engine.testbed.image(engine.envs))
        proof = prove(
            pool, ag.Victim(hint_policy), [Demand(threat, {"exposure": 0.9})], None, False
        )
    assert "is nan" in proof.failures[0]


def test_masked_gradients_are_a_failure():
    masked = band_victim(before=lambda pixels: pixels.detach() + 0 * pixels)
    with pytest.warns(ag.AttackWarning, match="only zero or NaN gradients"):
        proof = prove_on(Bands, masked, Linf, 4 / 255, 6)
    assert proof.rows[1]["student"]["mean"] == 10
    assert "masked" in proof.failures[0]


@pytest.mark.usefixtures("few_episodes")
def test_a_natural_audits_breaks_are_mended(tmp_path):
    def policy(frame):  # goes by a band's own level
        return int(np.abs(frame.mean((0, 2))[::4] - 180).argmin())

    make_env = partial(Bands, lead=60)
    options = {"factors": ["exposure"], "episodes": 2, "workers": 0, "progress": False}
    ag.audit(make_env, policy, threat="natural", **options).save(tmp_path)
    robust = harden(make_env, policy, threat=tmp_path)
    _, brighter = robust.proof.rows
    assert brighter["condition"] == "Under exposure 1.25"
    assert brighter["original"]["mean"] < 5 < 9 < brighter["student"]["mean"]


def as_image(seen):
    return {"image": torch.tensor(seen)}


def test_the_agent_labels_the_scene_as_it_was():
    make_env = partial(ag.make_dmc, "cheetah", "run", size=16, render_quality="fast")

    def policy(frames):
        return np.full(6, frames.mean() / 255)

    with open_engine(make_env, policy, batch=1, max_steps=3, examines=True) as engine:
        threat = Natural(engine.testbed.image(engine.envs))
        changed = Condition(threat, threat.check({"floor_colour": 1}))
        rows = Lessons(
            engine, 0, lambda seed: changed, as_image, lambda x: x["label"][:, 0]
        ).collect(6)
    usual, red = rows["image"].chunk(2)
    assert not torch.equal(usual, red)
    expected = torch.tensor(np.array([policy(each.numpy()) for each in usual])).float()
    torch.testing.assert_close(rows["answer"], expected.repeat(2, 1))


def test_a_scene_that_is_changed_late_replays_the_latest_episode_at_once(monkeypatch):
    monkeypatch.setattr(Natural, "prepare", lambda *_: None)

    def choose(look):
        return look["label"][:, 0].roll(np.random.randint(2), 1)

    with open_engine(Hinted, hint_policy, batch=1, examines=True) as engine:
        threat = Natural(engine.testbed.image(engine.envs))
        changed = Condition(threat, threat.check({"floor_colour": 1}))
        lessons = Lessons(engine, 0, lambda seed: changed if seed == 2 else CLEAN, as_image, choose)
        for name, steps in lessons.collect(30).items():
            assert torch.equal(steps[10:20], steps[20:]) or name == "place"


@pytest.mark.usefixtures("no_proof")
@pytest.mark.parametrize("network", ["own", "shallow"])
def test_the_attacked_play_is_pushed_one_way_for_a_whole_round(network, monkeypatch):
    class Still(Bands):
        action_space = spaces.Box(-1, 1, (1,), np.float32)

        def draw(self):
            self.length = self.np_random.integers(5, 15)
            return self.np_random.integers(110, 131, SHAPE, np.uint8)

        def pay(self, action):
            pushes[id(self)].append(action.item())
            return 0.0

    class Level(torch.nn.Linear):
        def forward(self, pixels):
            return super().forward((pixels.flatten(1) - 120) / 255)

    pushes = defaultdict(list)
    monkeypatch.setattr("adversarial_gym.hardening.dagger._ACTION_NOISE", 0)
    with seeded_globals(0):
        agent = ag.victim_from_module(Level(np.prod(SHAPE), 1), "actions")
    brief(Still, agent, network=network, env_steps=1000, batch=2, max_steps=None)
    rounds = torch.tensor([each[-200:] for each in pushes.values()]).view(2, 4, 50)
    one_way = (rounds - rounds.median()).sign().mean(2).abs() > 0.9
    assert one_way.sum(0).tolist() == [1] * 4


def test_one_thread_and_two_learn_the_same(hardened):
    batch = {"image": torch.randint(256, (64, 1, 1, 3, 16, 16)).byte(), "counts": torch.ones(64, 1)}
    batch |= {"extras": torch.zeros(64, 1, 1, 0), "label": torch.rand(64, 1, 4).softmax(2)}
    layout, learnt = hardened.module.layout, []
    changes = Changes([Demand(Linf(layout), EPSILON)], Natural(layout))
    for threads in (2, 1):
        learner = NewNetwork(copy.deepcopy(hardened.module).requires_grad_(), changes)
        torch.set_num_threads(threads)
        with seeded_globals(0), two_threads(True) as share:
            losses = [learner.update(batch, 1, 0, share) for _ in range(3)]
        assert torch.get_num_threads() == threads
        learnt.append((losses, learner.student.actor.weight.tolist()))
    assert learnt[0] == learnt[1]


def test_a_students_gradient_is_that_of_what_it_notices(hardened):
    student, strays = hardened.module, EPSILON * torch.randn(2, *hardened.module.rest.shape)
    plain = strays.requires_grad_() - 0.999 * strays.clamp(-student.ignored, student.ignored)
    found, wanted = (torch.autograd.grad(x.sum(), strays) for x in (student.notice(strays), plain))
    torch.testing.assert_close(found, wanted)


class Anything(gym.Env):
    def __init__(self, observations, actions):
        self.observation_space, self.action_space = copy.deepcopy((observations, actions))

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        return self.observation_space.sample(), 0.0, False, False, {}


def image(*shape, dtype=np.uint8, high=255):
    return spaces.Box(0, high, shape, dtype)


MIXED = {"front": image(14, 17, 3), "wrist": image(9, 9, dtype=np.float64, high=1)}
MIXED |= {"joints": spaces.Box(-np.inf, np.inf, (3,)), "gear": spaces.Discrete(3, start=1)}
SPACES = [
    (image(11, 30), spaces.Discrete(3, start=-1), "camera"),
    (image(2, 10, 13, 3), spaces.MultiDiscrete([2, 3]), "natural"),
    (spaces.Tuple([image(1, 9, 9), spaces.MultiDiscrete([2, 2])]), spaces.MultiBinary(3), None),
    (
        spaces.Dict(MIXED),
        spaces.Dict(arm=spaces.Box(-2, 5, (2, 2)), grip=spaces.MultiBinary(1)),
        None,
    ),
]


@unproven
@pytest.mark.filterwarnings("ignore::adversarial_gym.AttackWarning")
@pytest.mark.parametrize(("observations", "actions", "threat"), SPACES)
def test_any_layout_and_actions(observations, actions, threat, tmp_path):
    make_env, answer = partial(Anything, observations, actions), actions.sample()
    factors = {"factors": {"blur": 1, "delay": 2, "shift": (1, 0)}} if threat == "natural" else {}
    brief(make_env, lambda _: answer, threat=threat, **factors).save(tmp_path / "robust")
    robust, observation = ag.load_victim(tmp_path / "robust"), observations.sample()
    assert robust(observation) in actions
    assert ag.evaluate(make_env, robust, "critic", episodes=1, max_steps=1, queries=2).linf > 0
    if isinstance(observations, spaces.Dict):
        robust.export(tmp_path / "robust.pt2")
        exported = torch.export.load(tmp_path / "robust.pt2").module()
        batch = to_tensors(stack([observation]), lambda tensor: tensor)
        for ordered in (batch, dict(reversed(batch.items()))):
            np.testing.assert_equal(
                map_arrays(lambda x: x[0].numpy(), exported(ordered)), robust(observation)
            )


@pytest.mark.usefixtures("no_proof")
def test_a_student_keeps_the_frame_skip_of_its_sb3_teachers_emulator():
    pytest.importorskip("ale_py")
    make_env = partial(gym.make, "ALE/Pong-v5")
    envs = make_atari_env("ALE/Pong-v5", env_kwargs={"frameskip": 2})
    model = PPO("MlpPolicy", envs, n_steps=64, policy_kwargs={"net_arch": []}, seed=0)
    robust = brief(make_env, model, batch=1, max_steps=100)
    with open_engine(make_env, robust, batch=1, examines=False) as engine:
        assert next(x for x in layers(engine.envs.env) if hasattr(x, "ale"))._frameskip == 2


@pytest.mark.usefixtures("no_proof")
def test_a_student_gets_the_env_that_its_sb3_teacher_got(tmp_path):
    model = PPO("MlpPolicy", VecFrameStack(make_vec_env(Picture), 2), n_steps=64, seed=0)
    brief(Picture, model).save(tmp_path)
    assert ag.evaluate(Picture, ag.load_victim(tmp_path), episodes=1).lengths == [5]
    manifest = read_manifest(tmp_path)
    manifest["training"]["sb3"]["recipe"] = {"env_wrapper": "builtins.print"}
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(ag.AdversarialGymError, match="only name wrapper classes"):
        ag.evaluate(Picture, ag.load_victim(tmp_path), episodes=1)


@pytest.mark.usefixtures("no_proof")
def test_it_resumes_with_its_settings_and_only_for_its_own_agent(tmp_path, monkeypatch):
    log, env = RunDirectory.log, Hinted()

    def interrupt(self, metrics):
        log(self, metrics)
        raise KeyboardInterrupt

    with monkeypatch.context() as patched:
        patched.setattr(RunDirectory, "log", interrupt)
        with pytest.raises(KeyboardInterrupt):
            brief(lambda: env, hint_policy, epsilon=2 / 255, run_dir=tmp_path)
    resume = partial(ag.harden, lambda: env, run_dir=tmp_path, episodes=2, progress=False)
    with pytest.raises(ag.AdversarialGymError, match="another agent"):
        resume(lambda _: 0)
    with pytest.raises(ag.AdversarialGymError, match="other settings"):
        resume(hint_policy, epsilon=4 / 255)
    robust = resume(hint_policy)
    assert (robust.training["env_steps"], robust.training["settings"]["epsilon"]) == (200, 2 / 255)
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 2


def test_a_resumed_run_is_judged_by_the_metric_that_it_began_with(tmp_path, monkeypatch):
    judges = []
    monkeypatch.setattr(
        "adversarial_gym.hardening.run.prove",
        lambda *given: judges.append(given[-1].name) or SimpleNamespace(passed=True),
    )
    run = partial(brief, Hinted, hint_policy, run_dir=tmp_path)
    run(metric="cost"), run()
    assert judges == ["cost", "cost"]
    with pytest.raises(ag.AdversarialGymError, match="metric was 'cost'"):
        run(metric="return")


@pytest.mark.parametrize(
    ("make_env", "options", "words"),
    [
        (Lamps, {"epsilon": 8}, "8/255"),
        (Lamps, {"threat": "fog"}, "or the report of an audit"),
        (Lamps, {"threat": "natural", "epsilon": 0.1}, "no epsilon"),
        (Lamps, {"threat": "natural", "factors": ["fog"]}, ", ".join(list(FACTORS)[:2])),
        (Lamps, {"area": 0.1}, 'takes no area. That is for threat="patch"'),
        (Lamps, {"threat": "patch", "area": 2}, "0.02 for 2%"),
        (Lamps, {"network": "wide"}, "'shallow', 'deep'"),
        (Lamps, {"factors": ["blur"]}, "natural"),
        (partial(Lamps, shape=(3, 820, 820)), {}, "up to 2 MB"),
        (
            partial(Anything, spaces.Dict(a=image(9, 9), b=spaces.Text(3)), spaces.Discrete(2)),
            {},
            "Text",
        ),
    ],
)
def test_what_it_cannot_handle_is_refused_by_name(make_env, options, words):
    with pytest.raises(ag.AdversarialGymError, match=words):
        brief(make_env, lambda _: 0, **options)


@unproven
@pytest.mark.usefixtures("few_episodes")
def test_memory_that_was_not_declared_gets_a_student_with_memory():
    assert brief(Recall, with_a_global()).recurrent


def test_the_command_saves_a_failure_and_says_so(tmp_path, capsys):
    command = ["harden", "toys:Bands", "--victim=toys:band_policy", "--epsilon=50/255", "--json"]
    command += ["--env-steps=200", "--samples-per-step=1", "--episodes=2", f"--out={tmp_path}/out"]
    assert main(command) == 1
    assert (
        json.loads(capsys.readouterr().out)["failures"]
        == ag.load_victim(tmp_path / "out").proof.failures
    )


def test_a_proof_is_the_same_in_other_processes():
    proofs = []
    for workers in (0, 1):
        with open_engine(Bands, band_victim()) as engine, Pool(engine, workers) as pool:
            threat = Linf(engine.testbed.image(engine.envs))
            proofs.append(prove(pool, band_victim(), [Demand(threat, 3 / 255)], 5, progress=False))
    assert proofs[0] == proofs[1]


def test_the_training_attack_goes_on_while_it_has_changed_no_decision():
    class Summing(Learner):
        extras = update = victim = None

        def outputs(self, inputs, batch):
            self.passes += 1
            total = inputs.flatten(2).mean(2, keepdim=True)
            return torch.cat([torch.full_like(total, self.lead), total], 2), []

    learner = Summing(action_codec(spaces.Discrete(2)), None)
    learner.reach = torch.ones(2)
    batch = {"label": torch.tensor([[[1.0, 0.0]]]), "counts": torch.ones(1, 1)}
    for learner.lead, passes in ((0.1, 2), (2.0, 5)):
        learner.passes, low = 0, torch.zeros(1, 1, 1, 3, 4, 4)
        assert learner._attack(low, low + 1, batch, np.random.default_rng(0)).min() == 1
        assert learner.passes == passes


def test_a_student_that_resists_only_pgd_fails_its_proof(monkeypatch):
    monkeypatch.setattr(
        type(ag.load_attack("pgd")), "propose", lambda _, images, __: images + 1 / 255
    )
    proof = prove_on(Bands, band_victim(), Linf, 4 / 255, 6)
    assert not proof.passed
    assert proof.rows[1]["student"]["attack"] in ("apgd", "cw", "mad")
