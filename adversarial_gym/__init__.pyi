# The public names. `lazy_loader` reads this list, and so do type checkers.
from .adapters.drq import victim_from_drq as victim_from_drq
from .adapters.module import victim_from_module as victim_from_module
from .adapters.sb3.policies import victim_from_sb3 as victim_from_sb3
from .adapters.torchrl import victim_from_torchrl as victim_from_torchrl
from .adversaries.ppo.train import train_adversary as train_adversary
from .adversaries.seba.config import SEBAConfig as SEBAConfig
from .adversaries.seba.train import train_seba as train_seba
from .auditing.run import audit as audit
from .core.attack import Attack as Attack
from .core.attack import AttackContext as AttackContext
from .core.target import Target as Target
from .core.victim import Access as Access
from .core.victim import Victim as Victim
from .edits.back_ends.chat import ChatEndpoint as ChatEndpoint
from .edits.back_ends.diffusion_editor import DiffusionEditor as DiffusionEditor
from .edits.photos.env import ImageClassificationEnv as ImageClassificationEnv
from .edits.wrapper import SemanticEditWrapper as SemanticEditWrapper
from .envs.imagined import WorldModelEnv as WorldModelEnv
from .envs.imagined import WorldModelVectorEnv as WorldModelVectorEnv
from .envs.registration import make_atari as make_atari
from .envs.registration import make_dmc as make_dmc
from .evaluation.evaluate import evaluate as evaluate
from .runtime.errors import AdversarialGymError as AdversarialGymError
from .runtime.errors import AttackWarning as AttackWarning
from .victims.storage import load_victim as load_victim
from .world_model.config import WorldModelConfig as WorldModelConfig
from .world_model.train import train_world_model as train_world_model
from .wrappers.observation import AdversarialObservationWrapper as AdversarialObservationWrapper
from .wrappers.resolve import load_attack as load_attack
from .wrappers.sb3 import AdversarialVecEnv as AdversarialVecEnv
from .wrappers.torchrl import AdversarialTransform as AdversarialTransform
from .wrappers.vector import AdversarialVectorWrapper as AdversarialVectorWrapper

__version__: str
