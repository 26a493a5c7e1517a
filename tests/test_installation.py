"""The package as a user gets it: installed outside the checkout, in a fresh process."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TRAIN = """
import adversarial_gym, os
assert adversarial_gym.__file__.startswith(os.environ["PYTHONPATH"])
make_env = lambda: gym.make("AdvDMC/CheetahRun-v0", render_quality="fast", size={size})
attack = ag.train_seba(make_env, victim, env_steps=200, victim_queries=400)
print("trained", attack.training["spent"]["env_steps"])
"""
DM_CONTROL_FIRST = """
from dm_control import suite
import gymnasium as gym, adversarial_gym as ag
ag.load_victim("cheetah-run")
victim = lambda image: image[:6, 8, 8] / 255  # for small frames: only the order of imports matters
"""


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result


def python(script, site, **variables):
    hidden = ("MUJOCO_GL", "PYOPENGL_PLATFORM", "LP_NUM_THREADS", "DISPLAY", "WAYLAND_DISPLAY")
    environment = {key: value for key, value in os.environ.items() if key not in hidden}
    environment |= {"PYTHONPATH": str(site), **variables}
    return run(sys.executable, "-c", script, env=environment, cwd=site.parent)


def install(source, site):
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, source)
    return site


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The working tree as a repository of its own, without what git ignores."""
    folder = tmp_path_factory.mktemp("clone")
    files = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout
    for name in (name for name in files.splitlines() if (ROOT / name).exists()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (("init",), ("add", "."), ("commit", "-m", "Snapshot")):
        run(*git, *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--wheel", "--outdir", folder, clone)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def site(wheel):
    return install(wheel, wheel.parent / "site")


def test_the_wheel_holds_one_package_and_a_small_zoo(wheel):
    files = zipfile.ZipFile(wheel).infolist()
    tops = {file.filename.split("/")[0] for file in files}
    assert {top for top in tops if not top.endswith(".dist-info")} == {"adversarial_gym"}
    assert 1e6 < sum(file.file_size for file in files if "/zoo/" in file.filename) < 50e6


def test_a_git_url_installs_what_the_wheel_does(clone, site, tmp_path):
    def contents(folder):
        files = (folder / "adversarial_gym").rglob("*.*")
        return {f.relative_to(folder): f.read_bytes() for f in files if f.suffix != ".pyc"}

    assert contents(install(f"git+{clone.as_uri()}", tmp_path)) == contents(site)


def test_importing_loads_no_torch(site):
    script = "import sys, adversarial_gym; print({'torch', 'dm_control'} & set(sys.modules))"
    assert python(script, site).stdout == "set()\n"


def test_the_readme_example_runs_and_training_follows(site):
    example = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    result = python(example + TRAIN.format(size=84), site)
    assert result.stdout.endswith("trained 200\n")
    assert "Traceback" not in result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="the crash is Mesa's, on Linux")
@pytest.mark.parametrize("variables", [{}, {"MUJOCO_GL": "egl"}], ids=["unset", "egl"])
def test_training_works_when_dm_control_came_first(site, variables):
    script = DM_CONTROL_FIRST + TRAIN.format(size=16)
    assert python(script, site, **variables).stdout.endswith("trained 200\n")
