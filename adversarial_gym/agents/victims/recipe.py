"""Rebuilding a distilled victim from its TOML recipe."""

import tomllib
from dataclasses import asdict, dataclass
from pathlib import Path

import gymnasium as gym

from adversarial_gym.agents.victims.dagger import DaggerConfig
from adversarial_gym.agents.victims.distillation import distil
from adversarial_gym.agents.victims.falls import EndOnFall
from adversarial_gym.agents.victims.storage import save_drq
from adversarial_gym.agents.victims.teacher import TeacherConfig, train_teacher
from adversarial_gym.core.checkpoint import check_writable
from adversarial_gym.core.errors import UsageError
from adversarial_gym.core.settings import check_settings
from adversarial_gym.envs.dmc import DMCPixelEnv, DMCStateEnv


@dataclass(frozen=True)
class Falls:
    """Which entry of the state shows a fall, and how large it may get in training."""

    index: int
    teacher_limit: float
    student_limit: float

    def __post_init__(self) -> None:
        check_settings(self, may_be_zero=("index",))


@dataclass(frozen=True)
class Recipe:
    domain: str
    task: str
    teacher: TeacherConfig
    student: DaggerConfig
    falls: Falls | None = None
    seed: int = 0

    @classmethod
    def read(cls, file: Path) -> "Recipe":
        try:
            table = tomllib.loads(file.read_text(encoding="utf-8-sig"))
            return cls(
                teacher=TeacherConfig(**table.pop("teacher", {})),
                student=DaggerConfig(**table.pop("student", {})),
                falls=Falls(**table.pop("falls")) if "falls" in table else None,
                **table,
            )
        except (OSError, ValueError, TypeError) as error:
            raise UsageError(f"{file} is not a victim recipe: {error}") from error


def build_victim(recipe: Recipe, out: Path, run_dir: Path, teacher_file: Path | None) -> None:
    falls = recipe.falls
    check_writable(out, "drq")

    def make_state_env() -> gym.Env:
        env = DMCStateEnv(recipe.domain, recipe.task)
        return EndOnFall(env, falls.index, falls.teacher_limit) if falls else env

    def make_pixel_env(quality: str) -> gym.Env:
        env = DMCPixelEnv(recipe.domain, recipe.task, render_quality=quality)
        return EndOnFall(env, falls.index, falls.student_limit) if falls else env

    teacher = train_teacher(
        make_state_env,
        recipe.teacher,
        start_from=teacher_file,
        seed=recipe.seed,
        run_dir=run_dir / "teacher",
    )
    network = distil(
        make_pixel_env, teacher, recipe.student, seed=recipe.seed, run_dir=run_dir / "student"
    )
    save_drq(network, out, {"method": "DAgger from a state teacher", "recipe": asdict(recipe)})
