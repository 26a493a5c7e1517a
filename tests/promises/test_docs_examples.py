"""The Python examples of the README and the docs run as written, on toys and at small sizes."""

import re
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import gymnasium as gym
import jax
import pytest
import torch
from photo_toys import accept, fog_for_all, fooled_by_any_edit, stamp, write_photos
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack
from torchrl.modules import QValueActor
from toys import CleanRLPPO, Lamps, lamp_policy, lamp_victim

import adversarial_gym as ag
from adversarial_gym.threats.natural.factors import FACTORS

ROOT = Path(__file__).parents[2]
PAGES = {
    page.name: examples
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if (examples := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}
del PAGES["README.md"][1]  # test_installation.py runs that one, from a wheel
del PAGES["tutorial.md"]  # it has a test of its own
TINY_MODEL = ag.WorldModelConfig(channels=4, layers=1, tokenizer_updates=1, transformer_updates=1)
SMALL = {
    "train_seba": {"env_steps": 200, "victim_queries": 300},
    "train_adversary": {"env_steps": 200},
    "train_patch": {"victim_queries": 5_000},
    "train_world_model": {"env_steps": 100, "config": TINY_MODEL},
    "harden": {"env_steps": 200, "samples_per_step": 1, "episodes": 2, "max_steps": 2},
    "evaluate": {"episodes": 2, "max_steps": 1},
    "audit": {"attacks": [], "episodes": 2, "budget": 0.1, "workers": 0},
    "SemanticEditWrapper": {
        **{"classifier": fooled_by_any_edit, "editor": stamp},
        **{"proposer": fog_for_all, "verifier": accept},
    },
}

TIMED = {"shares": [0.05], "env_steps": 200, "attacks": []}
SMALL_AUDITS = {
    "patch": {"attacks": None, "areas": [0.01], "max_steps": 4, "max_queries": 30_000},
    "timed": TIMED,
    "all": TIMED | {"areas": [0.005], "factors": ["blur"], "max_queries": 30_000},
}


class ScriptableReader(torch.nn.Module):
    def forward(self, pixels):
        return torch.stack([half.mean((1, 2, 3)) for half in pixels.chunk(2, -1)], 1)


def shrunk(function, sizes, *arguments, **options):
    threat = options.get("threat") if function.__name__ == "audit" else None
    own = SMALL_AUDITS.get(threat, {})
    return function(*arguments, **options | sizes | own)


def what_the_reader_has(page):
    """The names that a page's examples take as given."""
    if page == "attacks.md":  # its target is an interval of the fourth dimension
        env = partial(gym.wrappers.TransformAction, func=lambda action: action[:1])
        reader = lamp_victim(discrete=False)
        return {
            "make_env": lambda: env(Lamps(False), action_space=gym.spaces.Box(-1, 1, (4,))),
            "victim": ag.Victim(
                lambda observation: reader(observation).repeat(4),
                network=lambda batch: reader.network(batch).expand(-1, 4),
                critic=reader.critic,
            ),
        }
    model = PPO("MlpPolicy", Lamps(), n_steps=64, seed=0)
    model.save("agent.zip")
    write_photos(Path(), "a.png").joinpath("labels.csv").write_text("file,label\na.png,0")
    memory = {"reset": lambda: None, "get_state": lambda: 0, "set_state": lambda state: None}
    agent = SimpleNamespace(act=lamp_policy, **memory)
    return {
        **{"make_env": Lamps, "policy": lamp_policy, "sb3_model": model, "agent": agent},
        **{"module": ScriptableReader(), "cleanrl_agent": CleanRLPPO(), "torch": torch},
        **{"jax": jax, "partial": partial, "params": {"weights": jax.numpy.eye(3 * 16 * 16, 2)}},
        **{
            "VecFrameStack": VecFrameStack,
            "make_vec_env": make_vec_env,
            "QValueActor": QValueActor,
        },
    }


@pytest.mark.filterwarnings("ignore::adversarial_gym.AttackWarning")
@pytest.mark.filterwarnings("ignore::adversarial_gym.HardeningWarning")
@pytest.mark.parametrize("page", PAGES)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch, few_episodes):
    monkeypatch.chdir(tmp_path)
    for name, sizes in SMALL.items():
        monkeypatch.setattr(ag, name, partial(shrunk, getattr(ag, name), sizes))
    given = {"ag": ag, "gym": gym, "PPO": PPO, **what_the_reader_has(page)}
    namespace = dict(given)
    with patch.dict(FACTORS):  # an example adds its own
        for example in PAGES[page]:
            exec(example, namespace)
    assert namespace.keys() - given.keys() - {"__builtins__"}


def test_the_reference_has_every_public_name():
    listed = re.findall(
        r"^::: adversarial_gym\.(\w+)$", (ROOT / "docs/reference.md").read_text(), re.M
    )
    assert set(listed) == set(ag.__all__)
