"""Env ids. Entry points are strings, so registering them imports nothing heavy."""

import gymnasium as gym

from adversarial_gym import zoo
from adversarial_gym.core.registry import ATTACK_NAMES, TRAINED

DMC_TASKS = ("cheetah-run", "walker-walk", "walker-run", "reacher-hard", "hopper-stand")
_ACRONYMS = ("pgd", "cw", "mad", "seba")


def clean_id(task: str) -> str:
    return f"AdvDMC/{_camel_case(task)}-v0"


def register_envs() -> None:
    for task in DMC_TASKS:
        domain, name = task.split("-")
        gym.register(
            clean_id(task),
            "adversarial_gym.envs.dmc:DMCPixelEnv",
            kwargs={"domain": domain, "task": name},
        )
        attacks = {name: name for name in ATTACK_NAMES if name not in TRAINED}
        if task in zoo.names("seba"):
            attacks["seba"] = task
        for name, attack in attacks.items():
            gym.register(
                clean_id(task).replace("-v0", f"-{_camel_case(name)}-v0"),
                "adversarial_gym.envs.attacked:make_attacked_env",
                kwargs={"clean_id": clean_id(task), "attack": attack},
                # With no wrapper above the attack, `env.epsilon = ...` reaches it.
                order_enforce=False,
                disable_env_checker=True,
            )


def _camel_case(name: str) -> str:
    if name in _ACRONYMS:
        return name.upper()
    return "SimBA" if name == "simba" else name.title().replace("-", "")
