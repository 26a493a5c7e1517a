"""The examples of training under attack in a user's own loop learn what they say."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from torchrl.record import CSVLogger

EXAMPLES = Path(__file__).parents[2] / "envs"


@pytest.fixture(autouse=True)
def examples(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


@pytest.mark.parametrize("library", ["sb3", "torchrl"])
def test_the_consistency_loss_keeps_the_skill_under_attack(library, capsys):
    runpy.run_path(str(EXAMPLES / f"{library}_under_attack.py"), run_name="__main__")
    found = re.findall(r"^(.+): ([\d.]+)$", capsys.readouterr().out, re.MULTILINE)
    returns = {name: float(value) for name, value in found}
    assert min(returns[name] for name in ("plain, clean", "robust, clean", "robust, apgd")) > 18
    assert returns["plain, apgd"] < 12


def test_logging_robustness_leaves_a_torchrl_training_as_it_was(tmp_path):
    train = runpy.run_path(str(EXAMPLES / "torchrl_under_attack.py"))["train"]
    watched, plain = train(0.1, CSVLogger("run", tmp_path), 200), train(0.1, None, 200)
    torch.testing.assert_close(watched.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert len((tmp_path / "run/scalars/robustness/pgd.csv").read_text().splitlines()) == 2
    assert (tmp_path / "most_robust.pt").exists()
