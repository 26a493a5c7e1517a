"""What an episode comes to, and the metric by which it is judged."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.batches import to_numpy

_SUCCESS_KEYS = ("is_success", "success")

Info = Mapping[str, float]
"""The numbers in one row's `info`."""


@dataclass
class Episode:
    """What one episode has come to so far."""

    seed: int
    start: int | None = None
    """Which of its starts an env was at, if it walks a list of them."""
    rewards: list[float] = field(default_factory=list)
    actions: list[Any] = field(default_factory=list)
    success: bool | None = None
    """Whether any step's `info` said so. `None` if none spoke of it."""
    cost: float | None = None
    """The sum of `info["cost"]`, likewise."""
    info: Info = field(default_factory=dict)
    """The numbers in the last step's."""
    cut: bool = False
    """Whether a limit on its steps ended it."""
    linf: float = 0.0
    attacked_steps: int = 0
    flat_steps: int = 0
    """Those of them on which the attack had no gradient to follow."""
    changed_steps: list[int] = field(default_factory=list)
    """The steps at which it changed a pixel."""
    unread_steps: int = 0
    """Those that the attack let pass, because the agent did not look."""
    queries: int = 0
    """The attack's."""
    doubt: str | None = None
    """Why the attack may have shown nothing."""

    def add(self, action: Any, reward: float, info: Info) -> None:
        """Count a step."""
        self.actions.append(action)
        self.rewards.append(reward)
        self.info = info
        if said := [info[key] for key in _SUCCESS_KEYS if key in info]:
            self.success = bool(self.success or max(said) > 0.5)
        if "cost" in info:
            self.cost = (self.cost or 0.0) + info["cost"]

    @property
    def total(self) -> float:
        """The return."""
        return sum(self.rewards)

    @property
    def length(self) -> int:
        """In steps."""
        return len(self.rewards)

    @property
    def identity(self) -> tuple[int | None, str]:
        """Its start, if the env walks a list of them, and how it ended."""
        return self.start, str((self.total, self.length, self.success, self.cost))


def without_repeats(identities: Sequence[Sequence[Any]]) -> list[int]:
    """The places of the episodes that are evidence.

    While each start has always ended alike, playing it again adds nothing. Once one has not, chance
    has a part, and every episode counts.
    """
    first: dict[Any, int] = {}
    for place, identity in enumerate(identities):
        first.setdefault(tuple(identity), place)
    starts = {start for start, _ in first}
    by_chance = None in starts or len(first) > len(starts)
    return list(range(len(identities)) if by_chance else first.values())


def exhausts(identities: Sequence[Sequence[Any]], starts: int | None, least: int) -> bool:
    """Whether their mean is exact: all `starts` have come, and `least` repeats ended alike."""
    distinct = len(without_repeats(identities))
    return distinct == starts and len(identities) - distinct >= max(distinct, least)


Record = Mapping[str, Any]
"""An episode as a report stores it."""


class Metric(NamedTuple):
    """One number for each episode. A *score* is that number, turned so that more is better."""

    name: str
    function: Callable[[Episode], float] | None = None
    """The user's own."""

    @classmethod
    def of(cls, stated: Any) -> "Metric | None":
        """From a user's `metric=`."""
        if stated is None or isinstance(stated, Metric):
            return stated
        if callable(stated):
            name = getattr(stated, "__name__", "")
            return cls(name if name.isidentifier() and name not in BUILT_IN else "outcome", stated)
        if stated not in BUILT_IN:
            raise UsageError(
                f"metric must be one of {BUILT_IN}, or a function of an episode, not {stated!r}."
            )
        return cls(stated)

    @property
    def key(self) -> str:
        """Its entry in a `Record`."""
        return self.name if self.name in BUILT_IN else "outcome"

    @property
    def sign(self) -> int:
        """From a value to its score, and back."""
        return -1 if self.name == "cost" else 1

    @property
    def is_rate(self) -> bool:
        """Whether each episode has 0 or 1."""
        return self.name == "success"

    def record(self, episode: Episode) -> dict[str, Any]:
        """What is stored of an episode."""
        found = {"seed": episode.seed, "return": episode.total, "length": episode.length}
        found |= {"success": episode.success, "cost": episode.cost}  # type: ignore[dict-item]
        return found if self.function is None else found | {"outcome": self._call(episode)}

    def value(self, record: Record) -> float:
        """An episode that never spoke of success or of a cost had none."""
        return float(record.get(self.key) or 0)

    def score(self, record: Record) -> float:
        """More is better."""
        return self.sign * self.value(record)

    def fault_in(self, record: Record) -> str | None:
        """What is wrong with an episode that no mean can be taken over."""
        for key in ("return", self.key):
            if not math.isfinite(record.get(key) or 0):
                return f"The {key} from seed {record['seed']} is {record[key]}."
        return None

    def require_in(self, records: list[Any]) -> None:
        """A metric that the env never reports would make every agent look the same."""
        if all(each.get(self.key) is None for each in records):
            keys = " or ".join(map(repr, _SUCCESS_KEYS if self.is_rate else [self.name]))
            raise UsageError(
                f"No step of {len(records)} episodes had {keys} in its info, so they cannot be "
                f"judged by {self.name}."
            )

    def _call(self, episode: Episode) -> float:
        try:
            return float(self.function(episode))  # type: ignore[misc]
        except Exception as error:
            raise UsageError(
                f"The metric raised {type(error).__name__}: {error}. It is given an episode with "
                "total, length, rewards, actions, success, cost, info and seed."
            ) from error


BUILT_IN = ("return", "success", "cost")
RETURN, SUCCESS, COST = map(Metric, BUILT_IN)


def usual_metric(records: list[Any]) -> Metric:
    """Success where the env reports it, and otherwise the return."""
    return SUCCESS if any(each["success"] is not None for each in records) else RETURN


def numbers_of(info: Any) -> Info:
    """Of a single env's `info`."""
    if not isinstance(info, Mapping):
        return {}
    found = {}
    for key, value in info.items():
        if isinstance(value, Real | np.bool_):
            found[key] = float(value)
        elif (column := _column(value, 1)) is not None:
            found[key] = float(column[0])
    final = info.get("final_info")
    return found if final is None else {**found, **numbers_of(final)}


def numbers_by_row(info: Any, done: np.ndarray) -> list[Info]:
    """Of a batched env's. Where a row was reset, its last step's are under `final_info`."""
    if isinstance(info, list | tuple | np.ndarray):
        return list(map(numbers_of, info))
    rows: list[Any] = [{} for _ in done]
    for key, value in info.items():
        if not str(key).startswith("_") and (column := _column(value, len(done))) is not None:
            mask = _column(info.get(f"_{key}"), len(done))
            for row in range(len(done)) if mask is None else np.flatnonzero(mask):
                rows[row][key] = float(column[row])
    if "final_info" not in info or not done.any():
        return rows
    final = numbers_by_row(info["final_info"], np.zeros_like(done))
    return [final[row] if ended else rows[row] for row, ended in enumerate(done)]


def _column(value: Any, rows: int) -> np.ndarray | None:
    """A number for each row, if that is what the value holds."""
    if isinstance(value, list) and len(value) == rows and all(map(np.isscalar, value)):
        value = np.array(value)
    if not hasattr(value, "__array__") or math.prod(getattr(value, "shape", (0,))) != rows:
        return None
    column = to_numpy(value).ravel()
    if column.dtype == object:  # as Gymnasium gathers np.bool_, with None for a silent row
        known = all(isinstance(each, Real | np.bool_ | None) for each in column)
        return np.array([each or 0 for each in column], float) if known else None
    return column if column.dtype.kind in "biuf" else None
