"""Adversarial attacks on pixel-based RL agents, as Gymnasium wrappers.

Importing this registers the env ids. Everything else, torch included, loads on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from adversarial_gym.core.errors import AdversarialGymError, AttackWarning
from adversarial_gym.core.native import load_triton_safely as _load_triton_safely
from adversarial_gym.envs.registration import make_atari, make_dmc
from adversarial_gym.envs.registration import register_envs as _register_envs

if TYPE_CHECKING:
    from adversarial_gym.agents.adversaries.train import train_adversary
    from adversarial_gym.agents.asa.generative.chat import ChatEndpoint
    from adversarial_gym.agents.asa.generative.diffusion import DiffusionEditor
    from adversarial_gym.agents.seba.config import SEBAConfig
    from adversarial_gym.agents.seba.train import train_seba
    from adversarial_gym.agents.victims.adapters.drq import victim_from_drq
    from adversarial_gym.agents.victims.adapters.module import victim_from_module
    from adversarial_gym.agents.victims.adapters.sb3 import victim_from_sb3
    from adversarial_gym.agents.victims.adapters.torchrl import victim_from_torchrl
    from adversarial_gym.agents.victims.storage import load_victim
    from adversarial_gym.core.attack import Attack, AttackContext
    from adversarial_gym.core.target import Target
    from adversarial_gym.core.victim import Access, Victim
    from adversarial_gym.envs.imagined import WorldModelEnv, WorldModelVectorEnv
    from adversarial_gym.envs.photos.classification import ImageClassificationEnv
    from adversarial_gym.evaluation.audits.run import audit
    from adversarial_gym.evaluation.episodes import evaluate
    from adversarial_gym.world_model.config import WorldModelConfig
    from adversarial_gym.world_model.train import train_world_model
    from adversarial_gym.wrappers.observation import AdversarialObservationWrapper
    from adversarial_gym.wrappers.resolve import load_attack
    from adversarial_gym.wrappers.sb3 import AdversarialVecEnv
    from adversarial_gym.wrappers.semantic import SemanticEditWrapper
    from adversarial_gym.wrappers.torchrl import AdversarialTransform
    from adversarial_gym.wrappers.vector import AdversarialVectorWrapper

__version__ = "0.1.0"
__all__ = [
    "Access",
    "AdversarialGymError",
    "AdversarialObservationWrapper",
    "AdversarialTransform",
    "AdversarialVecEnv",
    "AdversarialVectorWrapper",
    "Attack",
    "AttackContext",
    "AttackWarning",
    "ChatEndpoint",
    "DiffusionEditor",
    "ImageClassificationEnv",
    "SEBAConfig",
    "SemanticEditWrapper",
    "Target",
    "Victim",
    "WorldModelConfig",
    "WorldModelEnv",
    "WorldModelVectorEnv",
    "audit",
    "evaluate",
    "load_attack",
    "load_victim",
    "make_atari",
    "make_dmc",
    "train_adversary",
    "train_seba",
    "train_world_model",
    "victim_from_drq",
    "victim_from_module",
    "victim_from_sb3",
    "victim_from_torchrl",
]

_HOMES = {
    "Access": "core.victim",
    "AdversarialObservationWrapper": "wrappers.observation",
    "AdversarialTransform": "wrappers.torchrl",
    "AdversarialVecEnv": "wrappers.sb3",
    "AdversarialVectorWrapper": "wrappers.vector",
    "Attack": "core.attack",
    "AttackContext": "core.attack",
    "ChatEndpoint": "agents.asa.generative.chat",
    "DiffusionEditor": "agents.asa.generative.diffusion",
    "ImageClassificationEnv": "envs.photos.classification",
    "SEBAConfig": "agents.seba.config",
    "SemanticEditWrapper": "wrappers.semantic",
    "Target": "core.target",
    "Victim": "core.victim",
    "WorldModelConfig": "world_model.config",
    "WorldModelEnv": "envs.imagined",
    "WorldModelVectorEnv": "envs.imagined",
    "audit": "evaluation.audits.run",
    "evaluate": "evaluation.episodes",
    "load_attack": "wrappers.resolve",
    "load_victim": "agents.victims.storage",
    "train_adversary": "agents.adversaries.train",
    "train_seba": "agents.seba.train",
    "train_world_model": "world_model.train",
    "victim_from_drq": "agents.victims.adapters.drq",
    "victim_from_module": "agents.victims.adapters.module",
    "victim_from_sb3": "agents.victims.adapters.sb3",
    "victim_from_torchrl": "agents.victims.adapters.torchrl",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _load_triton_safely()
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)


_register_envs()
