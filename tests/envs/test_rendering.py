"""The OpenGL backend of a fresh process that has no screen."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="EGL is chosen on Linux")
RENDER = """
import sys, gymnasium as gym
{imports}
assert "torch" not in sys.modules
env = gym.make("Reacher-v5", render_mode="rgb_array", width=16, height=16)
env.reset()
print(env.render().shape)
env.close()
import triton  # after Mesa, a first import would crash
"""


def python(script, **variables):
    hidden = ("MUJOCO_GL", "PYOPENGL_PLATFORM", "LP_NUM_THREADS", "DISPLAY", "WAYLAND_DISPLAY")
    environment = {key: value for key, value in os.environ.items() if key not in hidden}
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, env=environment | variables, text=True).strip()


@pytest.mark.parametrize("imports", ["import adversarial_gym", "import mujoco, adversarial_gym"])
def test_gymnasiums_mujoco_envs_render(imports):
    pytest.importorskip("triton")
    assert python(RENDER.format(imports=imports)) == "(16, 16, 3)"


@pytest.mark.parametrize(
    ("variables", "backend"),
    [
        ({"MUJOCO_GL": "osmesa"}, "osmesa"),
        ({"PYOPENGL_PLATFORM": "osmesa"}, "None"),
        ({"DISPLAY": ":0"}, "None"),
    ],
)
def test_a_users_choice_or_screen_is_left_alone(variables, backend):
    script = "import os, adversarial_gym; print(os.environ.get('MUJOCO_GL'))"
    assert python(script, **variables) == backend
