"""What an audit runs: its settings, and the jobs that follow from them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from adversarial_gym.attacks.registry import ATTACK_NAMES, CONTROLS, TRAINED, attack_class
from adversarial_gym.core.victim import Access
from adversarial_gym.runtime.arguments import require_count
from adversarial_gym.runtime.errors import UsageError

CLEAN, RANDOM = "clean", "random-policy"
EPSILONS = tuple(levels / 255 for levels in (1, 2, 4, 8))
MAX_EPISODES, MAX_EPSILONS = 10_000, 64


@dataclass(frozen=True)
class Preset:
    episodes: int
    search_episodes: int
    """For attacks that query the victim at every step."""
    env_steps: int
    """For training each attack."""
    trains_at_each_epsilon: bool


PRESETS = {"quick": Preset(3, 2, 6_000, False), "thorough": Preset(10, 3, 20_000, True)}


class Job(NamedTuple):
    kind: str
    """`train`, `play` (one episode, a *cell*) or `fid`."""
    attack: str
    epsilon: float = 0.0
    seed: int = 0

    @property
    def name(self) -> str:
        return f"{self.kind}/{self.attack}-{255 * self.epsilon:.6g}-{self.seed}"


@dataclass(frozen=True)
class Plan(Preset):
    attacks: tuple[str, ...]
    epsilons: tuple[float, ...]
    seed: int
    max_steps: int | None
    batch: int
    layout: str | None
    key: str | None
    trained: Mapping[str, Mapping[str, Any]]
    """The attacks that were trained beforehand, by kind."""

    def __post_init__(self) -> None:
        require_count(2, MAX_EPISODES, episodes=self.episodes)
        if not 1 <= len(self.epsilons) <= MAX_EPSILONS:
            raise UsageError(f"An audit takes from 1 to {MAX_EPSILONS} values of epsilon.")
        require_count(0, seed=self.seed)

    def count(self, attack: str) -> int:
        searches = attack not in (CLEAN, RANDOM, *CONTROLS, *TRAINED)
        return min(self.episodes, self.search_episodes) if searches else self.episodes

    def cells(self, attack: str, epsilon: float = 0.0) -> list[Job]:
        """All attacks start from the same seeds."""
        return [Job("play", attack, epsilon, self.seed + n) for n in range(self.count(attack))]

    def plays(self, attack: str, epsilon: float) -> list[Job]:
        """The first cell of each batch, whose job plays the others too."""
        return self.cells(attack, epsilon)[:: self.batch]

    def batch_of(self, job: Job) -> list[Job]:
        size = 1 if job.attack in (CLEAN, RANDOM) else self.batch
        end = min(job.seed + size, self.seed + self.count(job.attack))
        return [job._replace(seed=seed) for seed in range(job.seed, end)]

    def rows(self) -> Iterator[tuple[str, float]]:
        return ((attack, epsilon) for attack in self.attacks for epsilon in self.epsilons)

    def training(self, attack: str, epsilon: float) -> Job | None:
        if attack not in TRAINED:
            return None
        if attack in self.trained:
            return Job("train", attack, self.trained[attack]["epsilon"], self.seed)
        trained_at = epsilon if self.trains_at_each_epsilon else self.epsilons[-1]
        return Job("train", attack, trained_at, self.seed)


def choose_attacks(wanted: Sequence[str] | None, access: Access) -> tuple[str, ...]:
    """The controls are always among them."""
    allowed = [name for name in ATTACK_NAMES if _needs(name) in access]
    if refused := [name for name in wanted or () if name not in allowed]:
        raise UsageError(
            f"{refused[0]!r} is not among the attacks that this victim's access allows: "
            f"{', '.join(allowed)}."
        )
    return tuple(name for name in allowed if wanted is None or name in (*CONTROLS, *wanted))


def is_white_box(attack: str) -> bool:
    """Whether it needs the victim's gradients or its critic."""
    return bool(_needs(attack) & (Access.GRADIENTS | Access.CRITIC))


def _needs(attack: str) -> Access:
    return attack_class(attack).needs | (Access.ACTIONS if attack in TRAINED else Access.NONE)
