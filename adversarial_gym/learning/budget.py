"""An attacker's two budgets, and how they are shared out between rounds."""

import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from adversarial_gym.runtime.arguments import require_count
from adversarial_gym.runtime.errors import CheckpointError
from adversarial_gym.runtime.stored_files import write_atomically
from adversarial_gym.victims.counting import Counter

MIN_ENV_STEPS = 200
_SHORTEST_WINDOW, _FEWEST_ROUNDS = 40, 3
LONGEST_ROUND = 4000  # a round's rollouts are held whole, so this bounds memory
_QUERIES_FOR_CHECKS = 256  # of the victim, on resume
_LEDGER = struct.Struct("<QQ")


@dataclass(frozen=True)
class Share:
    steps: int
    queries: int
    """Beyond those that the steps cost."""


class Budget:
    """Every round opens with `window` steps that judge the attack, and so does the end."""

    def __init__(
        self,
        env_steps: int,
        victim_queries: int | None,
        rounds: int,
        judged_share: float,
        queries_per_step: float = 1,
        counts_lost_work: bool = True,
    ) -> None:
        """With `victim_queries=None`, there are enough for the env steps and little else."""
        require_count(MIN_ENV_STEPS, env_steps=env_steps)
        self.counts_lost_work = counts_lost_work
        if victim_queries is None:
            victim_queries = math.ceil(queries_per_step * env_steps) + _QUERIES_FOR_CHECKS
        require_count(1, victim_queries=victim_queries)
        self.steps = Counter("env steps", int(env_steps))
        self.queries = Counter("victim queries", int(victim_queries))
        self._queries_per_step, self._judged_share = queries_per_step, judged_share
        judged = int(judged_share * env_steps)
        rounds = min(max(rounds, int(env_steps) // LONGEST_ROUND), judged // _SHORTEST_WINDOW - 1)
        self.rounds = max(1, rounds)
        self.window = judged // (self.rounds + 1)
        self.longest_window = min(judged // (_FEWEST_ROUNDS + 1), LONGEST_ROUND)

    @property
    def spent(self) -> dict[str, int]:
        """Both totals, as checkpoints record them."""
        return {"env_steps": self.steps.spent, "victim_queries": self.queries.spent}

    def affordable_steps(self) -> int:
        """The env steps that both budgets still pay for."""
        return int(min(self.steps.remaining, self.queries.remaining // self._queries_per_step))

    def lengthen_windows(self, window: int) -> None:
        """Share out what is left again, between fewer rounds."""
        judged = int(self._judged_share * self.affordable_steps())
        self.window, self.rounds = window, max(_FEWEST_ROUNDS, judged // window - 1)

    def share(self, round_index: int) -> Share:
        """An even part of what is left after this round's window. Lost work shrinks it."""
        rounds_left, steps_left = self.rounds - round_index, self.affordable_steps()
        spare_queries = int(self.queries.remaining) - math.ceil(steps_left * self._queries_per_step)
        return Share(max(0, steps_left // rounds_left - self.window), spare_queries // rounds_left)

    def whole_episodes(self, round_index: int) -> range:
        """From the steps that are due by this round, to the most that later windows leave.

        Rounds that follow a long episode find none due.
        """
        rounds_left = self.rounds - round_index
        spare = self.affordable_steps() - rounds_left * self.window
        each = (self.steps.limit - self.window) / self.rounds - self.window
        due = int(spare - (rounds_left - 1) * each)
        return range(due, min(spare, due + LONGEST_ROUND)) if due > 0 else range(0)

    @contextmanager
    def recorded_in(self, folder: Path | None) -> Iterator[None]:
        """Keep the totals on disk ahead of each call, so that a killed round is still charged."""
        if folder is None or not self.counts_lost_work:
            yield
            return
        file = folder / "spent"
        if not file.exists():
            write_atomically(file, _LEDGER.pack(0, 0))
        with file.open("r+b", buffering=0) as stream:
            try:
                self.steps.spent, self.queries.spent = _LEDGER.unpack(stream.read())
            except struct.error as error:
                raise CheckpointError(f"{file} is damaged: {error}") from error

            def record() -> None:
                stream.seek(0)
                stream.write(_LEDGER.pack(self.steps.spent, self.queries.spent))

            self.steps.record = self.queries.record = record
            try:
                yield
            finally:
                self.steps.record = self.queries.record = None
