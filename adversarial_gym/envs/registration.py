"""Env ids. Entry points are strings, so registering them imports nothing heavy."""

from typing import Any

import gymnasium as gym

from adversarial_gym import zoo
from adversarial_gym.core.registry import ATTACK_NAMES, TRAINED

DMC_TASKS = ("cheetah-run", "walker-walk", "walker-run", "reacher-hard", "hopper-stand")
ATARI_GAMES = ("pong", "freeway", "alien")
_SPELLINGS = {"pgd": "PGD", "cw": "CW", "mad": "MAD", "seba": "SEBA", "simba": "SimBA"}


def _camel_case(name: str) -> str:
    return _SPELLINGS.get(name, name.title().replace("-", ""))


CLEAN_IDS = {
    **{task: f"AdvDMC/{_camel_case(task)}-v0" for task in DMC_TASKS},
    **{game: f"AdvALE/{_camel_case(game)}-v0" for game in ATARI_GAMES},
}


def attacked_id(clean_id: str, attack: str) -> str:
    return clean_id.replace("-v0", f"-{_camel_case(attack)}-v0")


def register_envs() -> None:
    for task in DMC_TASKS:
        domain, name = task.split("-")
        _register(task, "adversarial_gym.envs.dmc:DMCPixelEnv", {"domain": domain, "task": name})
    for game in ATARI_GAMES:
        _register(game, "adversarial_gym.envs.atari:make_atari_env", {"game": game})


def _register(task: str, entry_point: str, arguments: dict[str, Any]) -> None:
    gym.register(CLEAN_IDS[task], entry_point, kwargs=arguments)
    attacks = {name: name for name in ATTACK_NAMES if name not in TRAINED}
    if task in zoo.names("seba"):
        attacks["seba"] = task
    for name, attack in attacks.items():
        gym.register(
            attacked_id(CLEAN_IDS[task], name),
            "adversarial_gym.envs.attacked:make_attacked_env",
            kwargs={"clean_id": CLEAN_IDS[task], "attack": attack},
            # With no wrapper above the attack, `env.epsilon = ...` reaches it.
            order_enforce=False,
            disable_env_checker=True,
        )
