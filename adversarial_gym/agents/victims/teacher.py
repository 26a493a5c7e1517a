"""State-based teachers for distillation, trained or fine-tuned with PPO."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torchrl.objectives.value.functional import generalized_advantage_estimate

from adversarial_gym.core.checkpoint import file_digest
from adversarial_gym.core.errors import CheckpointError
from adversarial_gym.core.networks import mlp
from adversarial_gym.core.progress import progress_bar
from adversarial_gym.core.run_directory import RunDirectory
from adversarial_gym.core.seeding import derive_seed, seeded_globals
from adversarial_gym.core.settings import check_settings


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
        return ((states - self.mean) / (self.var + 1e-8).sqrt()).clamp(-10, 10)

    def forward(self, states: Tensor) -> Tensor:
        return self.actor_mean(self.standardise(states)).clamp(-1, 1)

    def measure_states(self, envs: gym.vector.VectorEnv, seed: int) -> None:
        """Take the statistics for `standardise` from random play."""
        envs.reset(seed=seed)
        envs.action_space.seed(seed)
        states = np.concatenate([envs.step(envs.action_space.sample())[0] for _ in range(200)])
        self.var, self.mean = torch.var_mean(torch.from_numpy(states), 0)

    def load_weights(self, file: Path) -> None:
        """Read a safetensors file with `actor_mean.*`, `obs_rms.mean` and `obs_rms.var`."""
        try:
            weights = load_file(file)
            self.load_state_dict({k.removeprefix("obs_rms."): v for k, v in weights.items()})
        except (OSError, SafetensorError, RuntimeError) as error:
            raise CheckpointError(f"{file} is not a teacher for this task: {error}") from error


class TeacherTrainer(nn.Module):
    """PPO. A module, so that one state dict holds the actor and the critic."""

    def __init__(self, teacher: Teacher, config: TeacherConfig) -> None:
        super().__init__()
        self.teacher, self.config, self._noise = teacher, config, config.action_noise
        with torch.no_grad():
            for parameter in teacher.actor_mean[-1].parameters():
                parameter.mul_(config.initial_gain)
        self.critic = mlp(len(teacher.mean), 128, 1, nn.Tanh)
        self.optimiser = torch.optim.Adam(teacher.parameters())
        self.optimiser.add_param_group({"params": self.critic.parameters(), "lr": 1e-3})

    def train_round(
        self, envs: gym.vector.VectorEnv, states: np.ndarray, index: int
    ) -> tuple[np.ndarray, float]:
        """Returns the states reached, and the mean reward per step."""
        config = self.config
        progress = index / config.rounds
        self._noise = config.action_noise * (1 - progress) + config.final_action_noise * progress
        states, batch = self._collect(envs, states)
        rate = config.learning_rate * (1 - progress)
        self.optimiser.param_groups[0]["lr"] = rate if index >= config.critic_warmup else 0.0
        self._update(batch)
        return states, batch["reward"].mean().item()

    @torch.no_grad()
    def _collect(
        self, envs: gym.vector.VectorEnv, states: np.ndarray
    ) -> tuple[np.ndarray, dict[str, Tensor]]:
        rows = []
        for _ in range(self.config.horizon):
            state = self.teacher.standardise(torch.from_numpy(states))
            seen = state + self.config.state_noise * torch.randn_like(state)
            mean = self.teacher.actor_mean(seen)
            action = mean + self._noise * torch.randn_like(mean)
            states, reward, terminated, truncated, info = envs.step(action.clamp(-1, 1).numpy())
            done, reached = terminated | truncated, states.copy()
            for index in np.flatnonzero(done):
                reached[index] = info["final_obs"][index]
            rows.append(
                {
                    "state": state,
                    "seen": seen,
                    "action": action,
                    "log_prob": self._log_prob(mean, action),
                    "next": self.teacher.standardise(torch.from_numpy(reached)),
                    "reward": torch.from_numpy(reward).float()[:, None],
                    "done": torch.from_numpy(done)[:, None],
                    "terminated": torch.from_numpy(terminated)[:, None],
                }
            )
        batch = {key: torch.stack([row[key] for row in rows], 1) for key in rows[0]}  # (N, T, ·)
        batch["advantage"], batch["target"] = generalized_advantage_estimate(
            self.config.discount,
            0.9,
            self.critic(batch["state"]),
            self.critic(batch["next"]),
            batch["reward"] * (1 - self.config.discount),  # keeps values near 1
            batch["done"],
            batch["terminated"],
        )
        return states, {key: value.flatten(0, 1) for key, value in batch.items()}

    def _update(self, batch: dict[str, Tensor]) -> None:
        advantage = batch["advantage"][:, 0]
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        for _ in range(self.config.epochs):
            for rows in torch.randperm(len(advantage)).split(self.config.batch_size):
                mean = self.teacher.actor_mean(batch["seen"][rows])
                log_prob = self._log_prob(mean, batch["action"][rows])
                ratio = (log_prob - batch["log_prob"][rows]).exp()
                gain = torch.min(ratio * advantage[rows], ratio.clamp(0.8, 1.2) * advantage[rows])
                error = self.critic(batch["state"][rows]) - batch["target"][rows]
                # Means far outside the action range make a bang-bang policy, hard to imitate.
                overshoot = (mean.abs() - 1.2).relu().square().mean()
                self.optimiser.zero_grad()
                (error.square().mean() - gain.mean() + 0.02 * overshoot).backward()
                nn.utils.clip_grad_norm_(self.teacher.parameters(), 1.0)
                self.optimiser.step()

    def _log_prob(self, mean: Tensor, action: Tensor) -> Tensor:
        return -0.5 * ((action - mean) / self._noise).square().sum(-1)


def train_teacher(
    make_env: Callable[[], gym.Env],
    config: TeacherConfig,
    *,
    start_from: Path | None = None,
    seed: int = 0,
    run_dir: Path | None = None,
) -> Teacher:
    """Fine-tune the weights in `start_from`, or train from nothing."""
    digest = start_from and file_digest(start_from)
    settings = {**asdict(config), "seed": seed, "start_from": digest}
    envs = gym.vector.SyncVectorEnv(
        [lambda: gym.wrappers.TimeLimit(make_env(), config.episode_steps)] * config.envs,
        autoreset_mode=gym.vector.AutoresetMode.SAME_STEP,
    )
    with (
        closing(envs),
        RunDirectory(run_dir, "teacher-run", settings) as run,
        seeded_globals(derive_seed(seed, "teacher")),
        progress_bar("teacher", config.rounds) as report,
    ):
        state_size = gym.spaces.flatdim(envs.single_observation_space)
        teacher = Teacher(state_size, gym.spaces.flatdim(envs.single_action_space), config.hidden)
        if start_from is None:
            teacher.measure_states(envs, derive_seed(seed, "statistics"))
        else:
            teacher.load_weights(start_from)
        trainer = TeacherTrainer(teacher, config)
        first = 0
        if run.has("state"):
            state = run.load("state")
            trainer.load_state_dict(state["networks"])
            trainer.optimiser.load_state_dict(state["optimiser"])
            first = state["rounds"]
        states, _ = envs.reset(seed=derive_seed(seed, "teacher episodes", first))
        for index in range(first, config.rounds):
            states, reward = trainer.train_round(envs, states, index)
            saved = {"networks": trainer.state_dict(), "optimiser": trainer.optimiser.state_dict()}
            run.save("state", {**saved, "rounds": index + 1})
            run.log({"round": index, "reward": reward})
            report(index + 1, f"reward per step {reward:.2f}")
    return teacher
