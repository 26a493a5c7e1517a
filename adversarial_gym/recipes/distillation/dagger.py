"""DAgger: a pixel student acts, a state teacher labels, the student imitates."""

import copy
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adversarial_gym.learning.muon import Muon
from adversarial_gym.learning.networks import initialise_for_relu
from adversarial_gym.learning.replay import Batch, Replay, stack_rows
from adversarial_gym.playing.rollout import roll_out
from adversarial_gym.recipes.distillation.teacher import Teacher
from adversarial_gym.recipes.networks import FEATURES, DrQNetwork, random_shift
from adversarial_gym.runtime.arguments import check_settings
from adversarial_gym.runtime.devices import mixed_precision, to_working_precision

_LARGEST_BIAS = 2**15


@dataclass(frozen=True)
class DaggerConfig:
    rounds: int = 120
    """Each is `episodes_per_round` episodes and `updates_per_round` gradient steps."""
    episodes_per_round: int = 1
    episode_steps: int = 500
    updates_per_round: int = 120
    teacher_rounds: int = 30
    """The teacher's share of the steps falls from all to none over this many rounds."""
    replay_steps: int = 100_000
    batch_size: int = 32
    learning_rate: float = 0.01
    action_noise: float = 0.15
    default_render_every: int = 8
    """Every so many rounds are drawn at the default quality, the rest at the fast one."""
    critic_updates: int = 10_000
    discount: float = 0.99

    def __post_init__(self) -> None:
        check_settings(self, may_be_zero=("action_noise",))


class Dagger(nn.Module):
    """Trains the encoder and actor of a `DrQNetwork`."""

    centre: Tensor

    def __init__(self, student: DrQNetwork, teacher: Teacher, config: DaggerConfig) -> None:
        super().__init__()
        self.student, self.teacher, self.config = student, teacher, config
        initialise_for_relu(student.convolutions)
        # Predicting the state as well is a denser signal than the action alone.
        self.state_head = nn.Linear(FEATURES, len(teacher.mean))
        # The constant background dominates the convolutions' output and would stall the
        # projection. It is subtracted while training, and folded into the bias by `export`.
        self.register_buffer("centre", torch.zeros(student.projection.in_features))
        trained = [*student.parameters(), *self.state_head.parameters()]
        self.optimiser = Muon(trained, config.learning_rate)

    def borrow_encoder(self, donor: nn.Module) -> None:
        """Start from another `DrQNetwork`'s."""
        for part in ("convolutions", "projection", "norm"):
            getattr(self.student, part).load_state_dict(getattr(donor, part).state_dict())
        nn.init.zeros_(self.student.projection.bias)  # it held the donor's centre

    @torch.no_grad()
    def collect(self, env: gym.Env, seed: int, teacher_share: float, stage: DaggerConfig) -> Batch:
        """One episode, in which the teacher takes each step with probability `teacher_share`."""

        def choose(observations: dict[int, Any]) -> list[tuple[Any, Any]]:
            image = torch.from_numpy(observations[0])
            state = torch.from_numpy(env.get_wrapper_attr("state"))
            if torch.rand(()) < teacher_share:
                action = self.teacher(state)
            else:
                action = self.student.act(self._features(image[None] / 255))[0]
            action = (action + stage.action_noise * torch.randn_like(action)).clamp(-1, 1)
            return [(action.numpy(), {"image": image, "state": state, "action": action})]

        outcome = ("reward", "terminated", "truncated")
        steps = roll_out([env], [[seed]], choose, stage.episode_steps)
        return stack_rows([each.choice | {k: getattr(each, k) for k in outcome} for each in steps])

    def update(self, replay: Replay, stage: DaggerConfig, progress: float) -> dict[str, float]:
        """One gradient step. `progress` runs from 0 to 1 in each stage, and sets the rate."""
        positions, rate = torch.randint(len(replay), (stage.batch_size,)), 1 - progress
        if stage is self.config:
            rate = min(1.0, 1.25 * rate)
        else:  # a further stage is there for its own frames, which are the latest
            positions = positions.maximum(torch.randint(len(replay), (stage.batch_size,)))
        batch = replay.take(positions, "image", "state")
        with mixed_precision(self.centre.device):
            maps = self.student.convolve(to_working_precision(random_shift(batch["image"])))
            self.centre.lerp_(maps.detach().mean(0).float(), 0.05 if self.centre.any() else 1.0)
            projected = self.student.projection(maps - self.centre.to(maps.dtype))
        features = self.student.norm(projected.float()).tanh()
        with torch.no_grad():
            target = self.teacher(batch["state"])
        action_error = F.mse_loss(self.student.act(features), target)
        state = self.teacher.standardise(batch["state"])
        state_error = F.smooth_l1_loss(self.state_head(features), state)
        self.optimiser.set_rate(stage.learning_rate * rate)
        self.optimiser.zero_grad()
        (action_error + state_error).backward()
        self.optimiser.step()
        return {"action_error": action_error.item(), "state_error": state_error.item()}

    @torch.no_grad()
    def export(self) -> DrQNetwork:
        """A plain `DrQNetwork`, with weights that float16 holds exactly."""
        network = copy.deepcopy(self.student).half().float()
        projection = network.projection
        projection.bias.sub_(projection.weight @ self.centre)
        # The bias can pass float16's range, and the LayerNorm after it ignores a common scale.
        excess = (projection.bias.abs().max() / _LARGEST_BIAS).log2().ceil().clamp(min=0).exp2()
        for parameter in projection.parameters():
            parameter.div_(excess)
        return network.half().float()

    def _features(self, images: Tensor) -> Tensor:
        return self.student.trunk(self.student.convolve(images) - self.centre)
