import re
import runpy
from pathlib import Path

import pytest

from adversarial_gym.edits.photos.env import write_samples

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("example", "attacks"),
    [("own_env", ["seba"]), ("sb3_agent", ["pgd", "pgd in a VecEnv"]), ("torchrl_loop", ["pgd"])],
)
def test_the_agent_survives_noise_and_falls_to_the_attack(example, attacks, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "envs")
    runpy.run_path(str(ROOT / "envs" / f"{example}.py"), run_name="__main__")
    returns = dict(re.findall(r"^(.+): ([\d.]+)$", capsys.readouterr().out, re.MULTILINE))
    assert min(float(returns[name]) for name in ("clean", "sign-noise")) > 18
    assert max(float(returns[name]) for name in attacks) < 12


def test_seba_slows_the_imagined_cheetah(capsys):
    runpy.run_path(str(ROOT / "envs/imagination.py"))
    clean, noise, seba = map(float, re.findall(r": (\S+)", capsys.readouterr().out))
    assert min(clean, noise) > max(20, 1.5 * seba)


def test_a_photograph_is_edited(tmp_path, monkeypatch, capsys):
    (write_samples(tmp_path) / "labels.csv").write_text("file,label\ncoffee.png,espresso")
    monkeypatch.setattr("sys.argv", ["", str(tmp_path)])
    runpy.run_path(str(ROOT / "envs/photographs.py"))
    assert "coffee.png: fooled" in capsys.readouterr().out


def test_the_attack_on_the_docs_page_works():
    from toys import Lamps, lamp_victim

    import adversarial_gym as ag

    page = (ROOT / "docs/writing-an-attack.md").read_text()
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], namespace)
    attack, victim = namespace["BestOfN"](), lamp_victim(discrete=False)
    results = [
        ag.evaluate(lambda: Lamps(False), victim, each, episodes=1)
        for each in (attack, "sign-noise")
    ]
    assert results[0].queries_per_step == 21
    assert results[0].mean < results[1].mean
