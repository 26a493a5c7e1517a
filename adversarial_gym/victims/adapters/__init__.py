"""Users' agents as `Victim`s: one file for each framework, and the choice between them."""

import os
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from adversarial_gym.victims.adapters.cleanrl import is_cleanrl_agent
from adversarial_gym.victims.adapters.lerobot import is_lerobot, victim_from_lerobot
from adversarial_gym.victims.adapters.sb3.files import is_saved_model
from adversarial_gym.victims.victim import Victim

_SB3 = "sb3.policies:victim_from_sb3"
_ONNX = "onnx:victim_from_onnx"
_FILES = {".onnx": _ONNX, ".pt": "drq:victim_from_drq"}
_ADAPTERS = {
    ("lerobot", "PreTrainedPolicy"): "lerobot:victim_from_lerobot",
    ("onnx", "ModelProto"): _ONNX,
    ("onnxruntime", "InferenceSession"): _ONNX,
    ("stable_baselines3", "BaseAlgorithm"): _SB3,
    ("stable_baselines3", "BasePolicy"): _SB3,
    ("tensordict", "TensorDictModuleBase"): "torchrl:victim_from_torchrl",
}


def as_victim(policy: Any) -> Victim:
    """Whatever a user passed as an agent. Bases are matched by name, so no library is imported."""
    if is_lerobot(policy) and not is_saved_model(policy):  # `runs/ppo` may be `runs/ppo.zip`
        return victim_from_lerobot(policy)
    if isinstance(policy, str | os.PathLike):
        return resolve_name(f"{__name__}.{_FILES.get(Path(policy).suffix.lower(), _SB3)}")(policy)
    for base in type(policy).__mro__:
        if entry_point := _ADAPTERS.get((base.__module__.partition(".")[0], base.__name__)):
            return resolve_name(f"{__name__}.{entry_point}")(policy)
    if is_cleanrl_agent(policy):
        outputs = "actions" if hasattr(policy, "actor_mean") else "logits"
        return resolve_name(f"{__name__}.module:victim_from_module")(policy, outputs)
    return policy if isinstance(policy, Victim) else Victim(policy)
