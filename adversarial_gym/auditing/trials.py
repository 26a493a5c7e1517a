"""What an audit's strategy asks for: trials, and the jobs that add to what is known of them."""

from collections.abc import Generator, Iterable
from typing import Any, NamedTuple, TypeVar

from adversarial_gym.threats.natural.factors import NATURAL

ILLUSTRATIONS = ("film", "replay", "still", "diagnose")
EPISODES = ("play", "open")
"""A whole episode, or only its opening."""


class Trial(NamedTuple):
    """An attack at one strength, or a natural change. Its episodes make a row of the report."""

    attack: str
    strength: Any = 0.0
    options: tuple[tuple[str, Any], ...] = ()
    trained_at: float | None = None
    """For one that the audit trains."""
    brief: bool = False
    """Whether that training gets half of its env steps."""
    refits: bool = False
    """Whether each strength has a training of its own."""
    own: bool = False
    """Whether `attack` is the label of one that the user gave."""

    def at(self, strength: Any) -> "Trial":
        """The same attack at another strength."""
        return self._replace(strength=strength)

    def using(self, **options: Any) -> "Trial":
        """The same attack with more options. `None` takes one away."""
        kept = (pair for pair in (dict(self.options) | options).items() if pair[1] is not None)
        return self._replace(options=tuple(sorted(kept)))

    @property
    def is_natural(self) -> bool:
        """Whether its strength is a natural change, which needs no attack."""
        return self.attack == NATURAL and not self.own

    @property
    def label(self) -> str:
        """As the report writes it."""
        settings = sorted(self.strength) if self.is_natural else self.options
        return " ".join([self.attack, *(f"{key}={value}" for key, value in settings)])

    @property
    def training(self) -> "Trial | None":
        """What must be trained before its episodes."""
        strength = self.strength if self.refits else self.trained_at
        return Trial(self.attack, strength, brief=self.brief) if strength else None


CLEAN, RANDOM, BLIND = Trial("clean"), Trial("random-policy"), Trial("blind-policy")
BASELINES = (CLEAN, RANDOM, BLIND)


class Job(NamedTuple):
    kind: str
    """`train`, `screen`, `aim`, or one of `EPISODES` or `ILLUSTRATIONS`."""
    trial: Trial
    episode: int = 0
    """As an offset from the audit's seed."""
    limit: int | None = None
    """The steps after which an episode is cut."""
    measured: int = 0
    """If above 0, its frames are measured, as one share of so many."""
    screened: tuple[str, ...] = ()
    """The attacks of a screening."""

    @property
    def is_shared(self) -> bool:
        """Whether it is the same in the audits of several threats."""
        return self.trial in BASELINES or self.kind == "train"


T = TypeVar("T")
Steps = Generator[list[Job], None, T]
"""A strategy. It yields the next wave of jobs, and goes on when their results are in."""


def together(strategies: Iterable[Steps[Any]]) -> Steps[list[Any]]:
    """Advance several side by side, so that their waves make one."""
    running, results = dict(enumerate(strategies)), {}
    while running:
        jobs = []
        for index, strategy in list(running.items()):
            try:
                while not (wave := next(strategy)):
                    pass
                jobs += wave
            except StopIteration as end:
                results[index] = end.value
                del running[index]
        yield jobs
    return [results[index] for index in sorted(results)]
