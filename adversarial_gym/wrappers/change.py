"""What lies beneath every wrapper: a condition, applied to the observations of many envs."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np

from adversarial_gym.playing.attacker import Attacker
from adversarial_gym.playing.conditions import Condition
from adversarial_gym.runtime.arguments import require_count
from adversarial_gym.spaces.batches import take
from adversarial_gym.spaces.history import History
from adversarial_gym.spaces.image_search import ImageKey, PixelRange
from adversarial_gym.spaces.layout import ImageLayout, find_layout
from adversarial_gym.threats.natural.pictures import Pictures
from adversarial_gym.threats.natural.restyling import Restyling
from adversarial_gym.threats.natural.threat import Natural

Report = dict[str, Any]
"""What a wrapper adds to `info`, with a value for each env."""
T = TypeVar("T")


class Change:
    """It follows each env's episode by the steps that it is told."""

    def __init__(self, layout: ImageLayout, condition: Condition, attacker: Attacker) -> None:
        self.layout, self.condition, self._attacker = layout, condition, attacker
        self._histories: dict[int, History] = {}
        self._rng = np.random.default_rng()
        self._restyling: Restyling | None = None
        """The part that changes the scene, and so acts while the env draws."""

    def seed(self, seed: int) -> None:
        """Make its random draws repeat from here on."""
        require_count(0, seed=seed)
        self._rng = np.random.default_rng(seed)
        for env, history in self._histories.items():
            history.seed = seed + env

    def resetting(self, reset: Callable[[], T]) -> T:
        """Make a call that resets the envs."""
        if self._restyling is None:
            return reset()
        self._restyling.episode = object()
        result = self.stepping(reset)
        self._restyling.require_effect(episode_over=False)
        return result

    def stepping(self, step: Callable[[], T]) -> T:
        """Make a call that steps them, or draws them."""
        if self._restyling is None:
            return step()
        with self._restyling.applied():
            return step()

    def end_episode(self) -> None:
        """Call it when a step has ended an episode."""
        if self._restyling is not None:
            self._restyling.require_effect(episode_over=True)
            self._restyling.episode = object()  # a vector env resets within a step

    def in_episodes(
        self, batch: Any, steps: Sequence[int] | np.ndarray, envs: Any = None
    ) -> tuple[Any, Report]:
        """Change the observations of all envs, or of `envs`, given each one's step."""
        rows = []
        for env, step in zip(range(len(steps)) if envs is None else envs, steps, strict=True):
            if not step or env not in self._histories:
                self._histories[env] = History(int(self._rng.integers(2**31)))
            self._histories[env].step = int(step)
            rows.append(self._histories[env])
        return self._deliver(batch, rows)

    def of_rows(self, batch: Any, steps: np.ndarray, rows: np.ndarray) -> tuple[Any, Report]:
        """Likewise for the envs in a mask. The others show what they last showed."""
        if rows.all():
            return self.in_episodes(batch, steps)
        envs, planes = np.flatnonzero(rows).tolist(), self.layout.read(batch, batched=True)
        own = self.in_episodes(take(batch, envs), steps[envs], envs)[1] if envs else {}
        for env, history in self._histories.items():
            if history.delivered is not None:
                planes[env] = history.delivered
        report = {name: np.zeros(len(steps), values.dtype) for name, values in own.items()}
        for name, values in own.items():
            report[name][envs] = values
        return self.layout.write(batch, planes), report

    def _deliver(self, batch: Any, rows: Sequence[History]) -> tuple[Any, Report]:
        return self._attacker.deliver(batch, [self.condition] * len(rows), rows).batch, {}


class NaturalChange(Change):
    """It takes one env's observation space, and `NaturalShiftWrapper`'s arguments."""

    def __init__(
        self,
        space: gym.Space,
        env: Any = None,
        /,
        *,
        layout: str | None = None,
        key: ImageKey = None,
        pixel_range: PixelRange = None,
        scene: Any = None,
        pictures: Pictures = None,
        **strengths: Any,
    ) -> None:
        self.threat = Natural(find_layout(space, layout, key, pixel_range), scene, pictures)
        change = self.threat.check(strengths)
        super().__init__(self.threat.layout, Condition(self.threat, change), Attacker(None, space))
        self._restyling = self.threat.restyling(change, env)

    def of_rows(self, batch: Any, steps: np.ndarray, rows: np.ndarray) -> tuple[Any, Report]:
        batch, report = super().of_rows(batch, steps, rows)
        return batch if rows.all() else self.threat.as_last_shown(batch, self._histories), report
