import re
import runpy
from pathlib import Path

import pytest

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
