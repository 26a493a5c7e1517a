"""State-based teachers for distillation, trained or fine-tuned with PPO."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import count, islice
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from tensordict import TensorDict
from tensordict.nn import ProbabilisticTensorDictModule, TensorDictModule
from torch import Tensor, nn
from torchrl.modules import IndependentNormal
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value.functional import generalized_advantage_estimate

from adversarial_gym.learning.loop import Metrics, RunOptions, Trainer
from adversarial_gym.learning.networks import mlp
from adversarial_gym.learning.replay import stack_rows
from adversarial_gym.playing.factories import cut_short, open_envs
from adversarial_gym.playing.rollout import Step, roll_out
from adversarial_gym.runtime.arguments import check_settings
from adversarial_gym.runtime.errors import CheckpointError
from adversarial_gym.runtime.run_directory import RunDirectory
from adversarial_gym.runtime.seeding import derive_seed, seeded_globals
from adversarial_gym.runtime.stored_files import file_digest
from adversarial_gym.spaces.batches import take


@dataclass(frozen=True)
class TeacherConfig:
    env_steps: int = 1_500_000
    envs: int = 16
    horizon: int = 256
    episode_steps: int = 500
    """Shorter episodes give more practice at getting up, or at reaching a new target."""
    hidden: int = 512
    epochs: int = 3
    batch_size: int = 512
    learning_rate: float = 2e-4
    initial_gain: float = 0.25
    """Scales the output layer at the start. A saturated actor ignores exploration noise."""
    action_noise: float = 0.3
    final_action_noise: float = 0.3
    state_noise: float = 0.1
    """In standard deviations. A pixel student knows the state only roughly, so its teacher
    must not depend on knowing it exactly."""
    critic_warmup: int = 4
    """Rounds before the actor moves, so that an untrained critic does not spoil a good actor."""
    discount: float = 0.98

    def __post_init__(self) -> None:
        check_settings(self, may_be_zero=("env_steps", "state_noise", "critic_warmup"))

    @property
    def rounds(self) -> int:
        """Each is `horizon` steps of every env."""
        return self.env_steps // (self.envs * self.horizon)


class Teacher(nn.Module):
    """A tanh MLP on standardised states, for actions in [-1, 1]."""

    mean: Tensor
    var: Tensor

    def __init__(self, state_size: int, action_size: int, hidden: int = 512) -> None:
        super().__init__()
        self.actor_mean = mlp(state_size, hidden, action_size, nn.Tanh)
        self.register_buffer("mean", torch.zeros(state_size))
        self.register_buffer("var", torch.ones(state_size))

    def standardise(self, states: Tensor) -> Tensor:
        """In standard deviations, clipped to ±10."""
        return ((states - self.mean) / (self.var + 1e-8).sqrt()).clamp(-10, 10)

    def forward(self, states: Tensor) -> Tensor:
        return self.actor_mean(self.standardise(states)).clamp(-1, 1)

    def measure_states(self, envs: Sequence[gym.Env], seed: int) -> None:
        """Take the statistics for `standardise` from random play."""
        (actions := envs[0].action_space).seed(seed)
        steps = roll_out(
            envs, _seeds(envs, seed), lambda states: [(actions.sample(), None) for _ in states]
        )
        states = np.stack([step.next_observation for step in islice(steps, 200 * len(envs))])
        self.var, self.mean = torch.var_mean(torch.from_numpy(states), 0)

    def load_weights(self, file: Path) -> None:
        """Read a safetensors file with `actor_mean.*`, `obs_rms.mean` and `obs_rms.var`."""
        try:
            weights = load_file(file)
            self.load_state_dict({k.removeprefix("obs_rms."): v for k, v in weights.items()})
        except (OSError, SafetensorError, RuntimeError) as error:
            raise CheckpointError(f"{file} is not a teacher for this task: {error}") from error


class _ActorCritic(nn.Module):
    def __init__(self, teacher: Teacher, initial_gain: float) -> None:
        super().__init__()
        self.teacher, self.critic = teacher, mlp(len(teacher.mean), 128, 1, nn.Tanh)
        with torch.no_grad():
            for parameter in teacher.actor_mean[-1].parameters():
                parameter.mul_(initial_gain)
        self.optimiser = torch.optim.Adam(teacher.parameters())
        self.optimiser.add_param_group({"params": self.critic.parameters(), "lr": 1e-3})


class _Trainer(Trainer):
    """torchrl's PPO, on a Gaussian around the teacher's action whose width follows a schedule."""

    def __init__(
        self,
        teacher: Teacher,
        config: TeacherConfig,
        envs: Sequence[gym.Env],
        folder: RunDirectory,
        seed: int,
    ) -> None:
        super().__init__(folder, seed, config.rounds)
        self._teacher, self._config, self._envs = teacher, config, envs
        self.networks = _ActorCritic(teacher, config.initial_gain)
        self._policy = ProbabilisticTensorDictModule(
            ["loc", "scale"], ["action"], distribution_class=IndependentNormal, return_log_prob=True
        )
        self._critic = TensorDictModule(self.networks.critic, ["state"], ["state_value"])

    @cached_property
    def _steps(self) -> Iterator[Step]:
        seeds = _seeds(self._envs, derive_seed(self.seed, "teacher episodes", self.done))
        return roll_out(self._envs, seeds, self._choose)

    def train_round(self) -> Metrics:
        config, optimiser, steps = self._config, self.networks.optimiser, self._collect()
        rate = config.learning_rate * (1 - self.done / self.total)
        optimiser.param_groups[0]["lr"] = rate if self.done >= config.critic_warmup else 0.0
        loss = ClipPPOLoss(
            self._policy,
            self._critic,
            normalize_advantage=True,
            entropy_bonus=False,
            loss_critic_type="l2",
            functional=False,
        )
        for _ in range(config.epochs):
            for batch in steps[torch.randperm(len(steps))].split(config.batch_size):
                batch["loc"] = self._teacher.actor_mean(batch["seen"])
                # Means far outside the action range make a bang-bang policy, hard to imitate.
                overshoot = (batch["loc"].abs() - 1.2).relu().square().mean()
                losses = loss(batch)
                optimiser.zero_grad()
                (losses["loss_objective"] + losses["loss_critic"] + 0.02 * overshoot).backward()
                nn.utils.clip_grad_norm_(self._teacher.parameters(), 1.0)
                optimiser.step()
        return {"round": self.done, "reward": steps["reward"].mean().item()}

    def _choose(self, observations: dict[int, Any]) -> Iterator[tuple[Any, Any]]:
        config, progress = self._config, self.done / self.total
        states = self._teacher.standardise(torch.from_numpy(np.stack([*observations.values()])))
        seen = states + config.state_noise * torch.randn_like(states)
        loc = self._teacher.actor_mean(seen)
        noise = config.action_noise * (1 - progress) + config.final_action_noise * progress
        chosen = {"state": states, "seen": seen, "loc": loc, "scale": torch.full_like(loc, noise)}
        chosen["action"] = torch.normal(loc, noise)
        for row, action in enumerate(chosen["action"].clamp(-1, 1).numpy()):
            yield action, take(chosen, row)

    @torch.no_grad()
    def _collect(self) -> TensorDict:
        config, critic = self._config, self.networks.critic
        outcome = ("reward", "done", "terminated")
        rows = [
            {**step.choice, "next_state": step.next_observation}
            | {name: [getattr(step, name)] for name in outcome}
            for step in islice(self._steps, config.horizon * config.envs)
        ]
        steps = TensorDict(stack_rows(rows), [len(rows)]).reshape(-1, config.envs).transpose(0, 1)
        steps["action_log_prob"] = self._policy.get_dist(steps).log_prob(steps["action"])
        values = critic(steps["state"]), critic(self._teacher.standardise(steps["next_state"]))
        rewards = steps["reward"] * (1 - config.discount)  # keeps values near 1
        steps["advantage"], steps["value_target"] = generalized_advantage_estimate(
            config.discount, 0.9, *values, rewards, steps["done"], steps["terminated"]
        )
        return steps.reshape(-1)


def train_teacher(
    make_env: Callable[[], gym.Env],
    config: TeacherConfig,
    options: RunOptions,
    start_from: Path | None = None,
) -> Teacher:
    """Fine-tune the weights in `start_from`, or train from nothing."""
    digest = start_from and file_digest(start_from)
    settings = {**asdict(config), "seed": options.seed, "start_from": digest}
    with (
        open_envs(cut_short(make_env, config.episode_steps), config.envs) as envs,
        options.open("teacher", settings) as folder,
        seeded_globals(derive_seed(options.seed, "teacher")),
    ):
        states, actions = map(gym.spaces.flatdim, (envs[0].observation_space, envs[0].action_space))
        teacher = Teacher(states, actions, config.hidden)
        if start_from is None:
            teacher.measure_states(envs, derive_seed(options.seed, "statistics"))
        else:
            teacher.load_weights(start_from)
        _Trainer(teacher, config, envs, folder, options.seed).train("teacher", options.progress)
    return teacher


def _seeds(envs: Sequence[gym.Env], seed: int) -> list[Iterator[int]]:
    return [count(seed + row, len(envs)) for row in range(len(envs))]
