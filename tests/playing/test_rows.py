"""An episode comes out the same whatever else is in its batch, and wherever it is played."""

import os
from itertools import product

import gymnasium as gym
import pytest
import torch
import toys
from batched_toys import UnevenBands
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import BandReader, Bands, band_policy, band_victim

import adversarial_gym as ag
from adversarial_gym.playing import pool
from adversarial_gym.playing.conditions import AT_RANDOM, CLEAN, Condition
from adversarial_gym.playing.engine import Request
from adversarial_gym.playing.entrance import open_engine
from adversarial_gym.playing.hosting import ProcessEnvs
from adversarial_gym.runtime.errors import WorkerDiedError
from adversarial_gym.threats.camera import Camera
from adversarial_gym.threats.linf import Linf
from adversarial_gym.threats.natural.threat import Natural

pytestmark = pytest.mark.usefixtures("few_episodes")

ATTACKS = [
    *map(ag.load_attack, ("uniform-noise", "sign-noise", "brightness")),
    *(ag.load_attack(name, queries=4) for name in ("pgd", "cw", "mad", "square", "simba")),
    ag.load_attack("pgd", queries=3, objective="hold"),
    ag.load_attack("apgd", queries=44),
    ag.load_attack("steer", queries=40),
]
CHANGES = [
    {"sensor_noise": 0.05, "delay": 1},
    {"occlusion": 0.3},
    {"dropped_frames": 0.5, "blur": 2},
]


def stacked():
    return gym.wrappers.FrameStackObservation(UnevenBands(), 2)


class Remembering(BandReader):
    """Its state has its rows on the second axis, as an LSTM's has."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def forward(self, pixels, state):
        self.sizes.append(len(pixels))
        scores = super().forward(pixels[:, -1]) + (0 if state is None else 0.7 * state[0])
        return scores, scores[None]


VICTIMS = {
    "plain": lambda: ag.victim_from_module(BandReader(lambda x: x[:, -1]), "logits"),
    "sampling": lambda: ag.victim_from_module(
        BandReader(lambda x: x[:, -1]), "logits", sample=True
    ),
    "recurrent": lambda: ag.victim_from_module(Remembering(), "logits"),
}


@pytest.mark.parametrize("victim", VICTIMS)
@settings(max_examples=6)
@given(data=st.data(), rows=st.integers(2, 9))
def test_any_mix_of_conditions_gives_the_episodes_of_each_alone(victim, data, rows):
    with open_engine(stacked, VICTIMS[victim](), batch=rows) as engine:
        layout = engine.testbed.image(engine.envs)
        natural, bounded = Natural(layout), (Linf(layout), Camera(layout))
        attacks = data.draw(st.lists(st.sampled_from(ATTACKS), min_size=1, max_size=3))
        conditions = [CLEAN, AT_RANDOM, *(Condition(natural, natural.check(x)) for x in CHANGES)]
        conditions += [Condition(*x) for x in product(bounded, (2 / 255, 5 / 255), attacks)]
        request = st.builds(Request, st.sampled_from(conditions), st.integers(0, 9))
        requests = data.draw(st.lists(request, min_size=6, max_size=10))
        assert engine.play(requests) == [engine.play([each])[0] for each in requests]


def test_a_recurrent_module_plays_its_episodes_in_one_batch_and_keeps_its_own_state():
    victim = ag.victim_from_module(module := Remembering(), "logits")
    together = ag.evaluate(stacked, victim, "pgd", epsilon=2 / 255, queries=3, episodes=6)
    assert max(module.sizes) == 6
    assert victim.get_state() == [None]
    assert together == ag.evaluate(
        stacked, victim, "pgd", epsilon=2 / 255, queries=3, episodes=6, batch=1
    )


def test_an_attack_of_the_users_gets_one_budget_at_a_time():
    class Lift(ag.Attack):
        def propose(self, images, context):
            return images.add(1, alpha=context.epsilon / 2)

    with open_engine(Bands, band_policy) as engine:
        threat, attack = Linf(engine.testbed.image(engine.envs)), Lift()
        played = engine.play([Request(Condition(threat, x / 255, attack), 0) for x in (4, 8)])
    assert [round(255 * each.linf) for each in played] == [2, 4]


def test_pgd_reads_no_value_back_between_its_steps():
    from torch.utils._python_dispatch import TorchDispatchMode

    class Reads(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            self.count += function is torch.ops.aten._local_scalar_dense.default
            return function(*arguments, **(options or {}))

    def reads(queries):
        perturb = ag.Perturber(
            Bands.observation_space,
            Bands.action_space,
            "pgd",
            victim=band_victim(),
            queries=queries,
        )
        perturb(frames := torch.full((2, *toys.SHAPE), 120, dtype=torch.uint8))
        with pytest.MonkeyPatch.context() as patch, Reads() as mode:
            patch.setattr(torch.Tensor, "is_cpu", False, raising=False)  # as on a GPU
            perturb(frames)
        return mode.count

    assert reads(3) == reads(20) <= 3


def test_a_toy_audit_has_the_same_findings_with_any_rows_and_workers():
    options = {"epsilons": [2 / 255, 4 / 255], "env_steps": 200, "budget": 0.25, "progress": False}
    options |= {"max_steps": 2}
    options |= {"episodes": 2, "attacks": ["seba", "pgd", ("steer", {"queries": 40})]}
    victim = ag.victim_from_module(BandReader(), "logits")
    first, *others = (
        ag.audit(UnevenBands, victim, batch=rows, workers=workers, **options).findings
        for rows, workers in ((1, 0), (7, 2), (64, 0))
    )
    assert others == [first] * 2
    assert (first["white_box"]["survives"], first["white_box"]["breaks_at"]) == (2 / 255, 4 / 255)


def test_an_error_blames_its_own_condition():
    class Touchy(BandReader):
        def forward(self, pixels):
            assert pixels.max() < 134, "too bright"
            return super().forward(pixels)

    victim = ag.Victim(lambda frame: int(Touchy()(torch.tensor(frame)[None].float()).argmax()))
    victim.inspected = True
    options = {"attacks": [], "epsilons": [8 / 255], "workers": 0, "progress": False}
    found = ag.audit(Bands, victim, **options).findings
    assert [row["label"] for row in found["rows"]] == ["darkness"]
    assert all("too bright" in each["problem"] for each in found["failures"])


@pytest.fixture
def eager(monkeypatch):
    """Two cores, whose second is called on at once."""
    monkeypatch.setattr(pool.loky, "cpu_count", lambda: 2)
    monkeypatch.setattr(pool, "_PATIENCE", 0)


def test_by_default_long_work_is_shared_with_another_process(eager, tmp_path):
    parent, marker = os.getpid(), tmp_path / "elsewhere"

    class Waiting(Bands):
        def pay(self, action):
            if os.getpid() != parent and self.start == 1:
                marker.touch()
            return super().pay(action)

    with open_engine(Waiting, band_policy) as engine, pool.Pool(engine) as shared:

        def wait_for_the_other(engine):
            while not marker.exists():
                engine.play([Request(CLEAN, 0)])
            return os.getpid()

        def play(engine):
            return engine.play([Request(CLEAN, 1)])[0].total

        futures = [shared.submit(wait_for_the_other), shared.submit(play)]
        list(shared.as_completed(futures))
    assert [each.result() for each in futures] == [parent, 10]


def test_a_copy_that_lost_what_the_script_set_up_is_not_used(monkeypatch):
    monkeypatch.setattr(toys.Bands, "pay", lambda self, action: 7.0)  # a new import has the old one
    with pytest.warns(RuntimeWarning, match="copy of the env in another process behaves"):
        assert ag.evaluate(Bands, band_policy, workers=1).mean == 70


def test_envs_in_processes_give_the_same_episodes_and_one_that_dies_is_replaced(tmp_path):
    class Mortal(UnevenBands):
        def pay(self, action):
            if self.start == 99 and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os._exit(9)
            return super().pay(action)

    with open_engine(Mortal, band_victim(), batch=3) as engine:
        noise = Condition(Linf(engine.testbed.image(engine.envs)), 30 / 255, ATTACKS[1])
        requests = [Request(noise, seed) for seed in range(7)]
        here, engine.envs = engine.play(requests), ProcessEnvs(engine, 2)
        try:
            with pytest.raises(WorkerDiedError):
                engine.play([Request(CLEAN, 99)])
            assert engine.play(requests) == here
        finally:
            engine.envs.close()
