"""The tutorial runs as written, and prints what it shows."""

import re
import shlex
from pathlib import Path

from adversarial_gym.cli.main import main

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/tutorial.md").read_text()


def test_each_step_gives_what_the_page_shows(tmp_path, monkeypatch, capsys, few_episodes):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "envs")
    steps = re.findall(r"```python\n(.*?)```\s+```text\n(.*?)```", PAGE, re.DOTALL)
    assert len(steps) == PAGE.count("```python")
    namespace = {}
    for code, shown in steps:
        exec(code, namespace)
        assert capsys.readouterr().out.startswith(shown)
    (command,) = re.findall(r"```sh\nadversarial-gym (.*?)\n```", PAGE)
    assert main(shlex.split(command)) == 1
    assert "--fail-under 18 is not met" in capsys.readouterr().err
