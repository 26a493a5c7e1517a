"""Policy distillation (Rusu et al., 2016) on top of Rainbow, from a DQN that already plays well."""

from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from adversarial_gym.recipes.reinforcement.rainbow import Rainbow, RainbowConfig
from adversarial_gym.runtime.errors import CheckpointError
from adversarial_gym.spaces.descriptions import EnvSpaces

# Q-values of good and bad actions differ by hundredths. The student's is softer, so that it
# learns wider gaps than the teacher has and small errors do not change its choice.
_TEACHER_TEMPERATURE, _STUDENT_TEMPERATURE = 0.01, 0.1
_TEACHER_PLAYS_UNTIL, _RANDOM_SHARE = 0.3, 0.02


class DuelingDQN(nn.Module):
    """The Nature network with duelling heads, sized by its file. Images in [0, 1] to Q-values."""

    def __init__(self, file: Path) -> None:
        super().__init__()
        try:
            weights = load_file(file)
            self.cnn_layer = nn.ModuleDict()
            for name, stride in (("conv1", 4), ("conv2", 2), ("conv3", 1)):
                outputs, inputs, size, _ = weights[f"cnn_layer.{name}.weight"].shape
                self.cnn_layer[name] = nn.Conv2d(inputs, outputs, size, stride)
            self.action_fc, self.action_value, self.state_value_fc, self.state_value = (
                nn.Linear(*weights[f"{name}.weight"].T.shape)
                for name in ("action_fc", "action_value", "state_value_fc", "state_value")
            )
            self.load_state_dict(weights)
        except (OSError, SafetensorError, KeyError, RuntimeError) as error:
            raise CheckpointError(f"{file} is not a duelling DQN: {error!r}") from error

    def forward(self, images: Tensor) -> Tensor:
        for convolution in self.cnn_layer.values():
            images = convolution(images).relu()
        features = images.flatten(1)
        with torch.autocast(images.device.type, enabled=False):  # the gaps are small
            advantages = self.action_value(self.action_fc(features.float()).relu())
            value = self.state_value(self.state_value_fc(features.float()).relu())
        return value + advantages - advantages.mean(1, keepdim=True)


class GuidedRainbow(Rainbow):
    """Rainbow's own loss keeps its outputs Q-values, while the teacher ranks the actions."""

    def __init__(
        self, spaces: EnvSpaces, config: RainbowConfig, device: torch.device, file: Path
    ) -> None:
        super().__init__(spaces, config, device)
        self.teacher = DuelingDQN(file).requires_grad_(False).to(device)
        if self.teacher.action_value.out_features != spaces.codec.size:
            raise CheckpointError(f"{file} plays a game with another number of actions.")
        self._teacher_share = 1.0

    @torch.no_grad()
    def explore(self, planes: Tensor) -> Tensor:
        guided = torch.rand(()) < self._teacher_share
        scores = self.teacher(self.images(planes)) if guided else super().explore(planes)
        slips = torch.rand_like(scores[:, :1]) < _RANDOM_SHARE
        return torch.where(slips, torch.rand_like(scores), scores)

    def guidance(self, images: Tensor, logits: Tensor, progress: float) -> Tensor:
        self._teacher_share = 1 - progress / _TEACHER_PLAYS_UNTIL
        wanted = (self.teacher(images) / _TEACHER_TEMPERATURE).softmax(1)
        scores = self.online.expectation(logits) / _STUDENT_TEMPERATURE
        return F.kl_div(scores.log_softmax(1), wanted, reduction="none").sum(1)
