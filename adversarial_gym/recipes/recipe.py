"""Rebuilding a victim from its TOML recipe: by distillation, or by RL from pixels."""

import tomllib
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym

from adversarial_gym.envs.dmc import DMCPixelEnv, DMCStateEnv
from adversarial_gym.envs.registration import make_atari, make_dmc
from adversarial_gym.learning.loop import RunOptions
from adversarial_gym.recipes.distillation.dagger import DaggerConfig
from adversarial_gym.recipes.distillation.teacher import TeacherConfig, train_teacher
from adversarial_gym.recipes.distillation.train import distil
from adversarial_gym.recipes.distillation.training_task import (
    EndOnFall,
    Falls,
    ShapeReward,
    Shaping,
    View,
    ViewedState,
    show_view,
)
from adversarial_gym.recipes.reinforcement.train import train_victim
from adversarial_gym.recipes.storage import KIND, save_victim
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.stored_files import check_writable, is_checkpoint


@dataclass(frozen=True)
class DistillationRecipe:
    domain: str
    task: str
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
    student: DaggerConfig = field(default_factory=DaggerConfig)
    further: list[dict[str, Any]] = field(default_factory=list)
    """More stages of the student's training, each with the settings that differ in it."""
    view: View = field(default_factory=View)
    falls: Falls | None = None
    shaping: Shaping | None = None
    encoder_from: str | None = None
    """Whose encoder the student starts with: a shipped victim, or a recipe to build first."""
    seed: int = 0

    def __post_init__(self) -> None:
        for changes in self.further:
            replace(self.student, **changes)  # refuses a mistake before the teacher is trained

    def make_state_env(self) -> gym.Env:
        """The teacher's."""
        env: gym.Env = DMCStateEnv(self.domain, self.task)
        if self.falls:
            env = EndOnFall(env, self.falls.index, self.falls.teacher_limit)
        if self.shaping:
            env = ShapeReward(env, self.shaping)
        return show_view(env, self.view)

    def make_pixel_env(self, quality: str) -> gym.Env:
        """The student's."""
        env: gym.Env = DMCPixelEnv(self.domain, self.task, render_quality=quality)
        if self.falls:
            env = EndOnFall(env, self.falls.index, self.falls.student_limit)
        return ViewedState(env, self.view)

    def build(
        self, out: Path, run_dir: Path, teacher_file: Path | None, home: Path, device: str = "cpu"
    ) -> None:
        """`home` is the recipe's folder."""
        if device != "cpu":
            raise UsageError("A distillation runs on the CPU. Leave out --device.")
        check_writable(out, KIND)
        donor = self._find_donor(run_dir, teacher_file, home)
        teacher = train_teacher(
            self.make_state_env,
            self.teacher,
            RunOptions(self.seed, run_dir / "teacher"),
            start_from=teacher_file,
        )
        network, spaces = distil(
            self.make_pixel_env,
            teacher,
            self.student,
            RunOptions(self.seed, run_dir / "student"),
            further=self.further,
            encoder_from=donor,
        )
        training = {"method": "DAgger from a state teacher", "recipe": asdict(self)}
        save_victim(network, spaces, out, training)

    def _find_donor(
        self, run_dir: Path, teacher_file: Path | None, home: Path
    ) -> str | Path | None:
        if self.encoder_from is None or not self.encoder_from.endswith(".toml"):
            return self.encoder_from
        file, out = home / self.encoder_from, run_dir / "encoder"
        first = read_recipe(file)
        if not isinstance(first, DistillationRecipe) or str(first.encoder_from).endswith(".toml"):
            raise UsageError(f"{file} must be a distillation that starts from no further recipe.")
        if not is_checkpoint(out):
            first.build(out, run_dir / "encoder.run", teacher_file, file.parent)
        return out


@dataclass(frozen=True)
class PixelRecipe:
    algorithm: str
    env: dict[str, Any]
    """The arguments of `make_atari` if it names a `game`, or else of `make_dmc`."""
    settings: dict[str, Any] = field(default_factory=dict)
    with_teacher: dict[str, Any] = field(default_factory=dict)
    """Settings that replace the others when there is a teacher."""
    seed: int = 0

    def build(
        self, out: Path, run_dir: Path, teacher_file: Path | None, home: Path, device: str = "cpu"
    ) -> None:
        """As `DistillationRecipe.build`."""
        make: Any = make_atari if "game" in self.env else make_dmc
        train_victim(
            self.algorithm,
            partial(make, **self.env),
            self.settings | (self.with_teacher if teacher_file else {}),
            out,
            RunOptions(self.seed, run_dir),
            device=device,
            teacher=teacher_file,
        )


_TABLES = {
    "teacher": TeacherConfig,
    "student": DaggerConfig,
    "view": View,
    "falls": Falls,
    "shaping": Shaping,
}


def read_recipe(file: Path) -> DistillationRecipe | PixelRecipe:
    """One that names an `algorithm` trains from pixels."""
    try:
        entries = tomllib.loads(file.read_text(encoding="utf-8-sig"))
        if "algorithm" in entries:
            return PixelRecipe(**entries)
        tables = {name: kind(**entries[name]) for name, kind in _TABLES.items() if name in entries}
        return DistillationRecipe(**(entries | tables))
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"{file} is not a victim recipe: {error}") from error
