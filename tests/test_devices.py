"""Attacks and trainers follow a victim onto its device, and mix no tensors of two."""

import os
import subprocess
import sys
import warnings
from pathlib import Path
from unittest.mock import patch


def test_on_a_pretend_gpu():
    variables = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path]),
    }
    result = subprocess.run(
        [sys.executable, __file__], env=variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == ["pretend:0"]


def exercise():
    import numpy as np
    from gymnasium import spaces
    from gymnasium.wrappers import FrameStackObservation, TransformObservation
    from pretend_gpu import DEVICE
    from toys import SHAPE, LampReader, Lamps

    import adversarial_gym as ag
    from adversarial_gym.attacks.registry import ATTACK_NAMES, TRAINED

    def floats():
        space = spaces.Dict(eye=spaces.Box(0, 1, SHAPE), place=spaces.Box(0, 1, (2,), np.float64))
        env = TransformObservation(
            Lamps(False, 2), lambda x: {"eye": x / np.float32(255), "place": np.ones(2)}, space
        )
        return FrameStackObservation(env, 2)

    discrete, continuous = LampReader().to(DEVICE), LampReader(False).to(DEVICE)
    preprocess = {"preprocess": lambda batch: 255 * batch["eye"][:, -1], "critic": continuous.value}
    cases = [
        (lambda: Lamps(length=2), ag.victim_from_module(discrete, "q-values"), "observation"),
        (floats, ag.victim_from_module(continuous, "actions", **preprocess), "camera"),
    ]
    for make_env, victim, threat in cases:
        options = {"env_steps": 200, "threat": threat, "progress": False}
        attacks = [ag.train_seba(make_env, victim, victim_queries=300, **options)]
        attacks += [
            ag.train_adversary(name, make_env, victim, **options) for name in ("optimal", "pa-ad")
        ]
        for attack in (*attacks, *(name for name in ATTACK_NAMES if name not in TRAINED)):
            few = {"queries": 32} if attack in ("square", "simba", "steer") else {}
            ag.evaluate(
                make_env, victim, attack, episodes=2, batch=2, max_steps=1, threat=threat, **few
            )
        sizes = {"samples_per_step": 1, "episodes": 2, "max_steps": 1, "batch": 64}
        robust = ag.harden(make_env, victim, **options, **sizes)
        ag.evaluate(make_env, robust, "critic", episodes=1, queries=2)
    options = {
        "attacks": [("pgd", {"objective": "hold", "queries": 2})],
        "episodes": 2,
        "workers": 0,
    }
    found = ag.audit(
        *cases[0][:2], epsilons=[8 / 255], budget=0.01, progress=False, **options
    ).findings
    assert not found["failures"], found["failures"]
    assert not any("could not be shown" in each for each in found["warnings"]), found["warnings"]
    print(found["versions"]["device"])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with (  # the fewest episodes and frames, since every operation is slow here
        patch("adversarial_gym.evaluation.statistics._CHEAP_WORK", 0),
        patch("adversarial_gym.evaluation.reach._MOST_FRAMES", 8),
    ):
        exercise()
