"""The search for a patch: candidates are fitted on footage, judged in play, and refined."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from adversarial_gym.adversaries.patch.fitting import Candidate, fit, fitting_cost
from adversarial_gym.adversaries.patch.footage import Footage, Recorder
from adversarial_gym.adversaries.patch.judging import Judge
from adversarial_gym.adversaries.patch.places import (
    find_candidates,
    neighbours,
    placed,
    placing_cost,
    resized,
)
from adversarial_gym.attacks.patch import PatchAttack
from adversarial_gym.evaluation.screening import Frames, has_dead_gradients
from adversarial_gym.playing.engine import Engine
from adversarial_gym.playing.outcomes import Metric
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.seeding import derive_seed, seeded_globals
from adversarial_gym.threats.linf import DEFAULT_EPSILON
from adversarial_gym.threats.patch import Patch, Place, Surface

USUAL_QUERIES = 50_000
# Shares of the queries
_FOR_AN_EPISODE = 0.05
_FOR_THE_SCAN, _MOST_FOR_THE_SCAN = 0.08, 0.35
_FOR_PLACING = 0.2  # of those that are left
_FOR_A_WAVE = 0.2
_FOR_A_MOVE = 0.12
_FOR_THE_LAST_JUDGEMENT = 0.12
_QUERIES_FOR_A_GRADIENT = 8  # it costs three, and tells more than a hundred
# Losses
_BREAKING = 0.6  # from which a patch's controls count against it
_ENOUGH = 0.85  # more makes a break no clearer
_HARMLESS, _HARMFUL = 0.12, 0.3  # of the controls
_REFINED = 2  # candidates

Corner = tuple[int, int] | None


class _Judged(NamedTuple):
    candidate: Candidate
    loss: float
    control_loss: float

    @property
    def merit(self) -> tuple[float, float]:
        """Any break beats none, and one that hides nothing beats one that does."""
        if self.loss < _BREAKING:
            return round(self.loss, 1), self.candidate.moved
        spared = min(self.loss, _ENOUGH) - min(max(self.control_loss, _HARMLESS), _HARMFUL)
        return 1 + spared, self.loss


class PatchSearch:
    """`judges_afresh` keeps queries back for `Judge.afresh`, and always refines the best."""

    def __init__(
        self,
        engine: Engine,
        area: float,
        corner: Corner,
        *,
        gradients: bool,
        metric: Metric | None,
        queries: float,
        seed: int,
        judges_afresh: bool = False,
    ) -> None:
        self._engine, self._area, self._corner, self._seed = engine, area, corner, seed
        self._metric, self._queries, self._judges_afresh = metric, queries, judges_afresh
        self.gradients = gradients
        """Whether it follows the agent's, which it gives up if they lead nowhere."""
        self._judged: list[_Judged] = []
        self._checks = {"env_steps": 0, "victim_queries": 0}

    def run(self) -> PatchAttack:
        """The best that was found."""
        with seeded_globals(derive_seed(self._seed, "patch")):
            changing, aimed = self._prepare()
            self._wave(changing := self._placed(changing))
            if not self._is_done():
                self._wave(self._placed(aimed))
            if self._judges_afresh or not self._is_done():
                self._refine()
            patch = self._attack(self._ranked()[0].candidate if self._judged else changing[0])
            if self._judges_afresh:
                most = _FOR_THE_LAST_JUDGEMENT * self._queries
                patch.training["judged"] = self._judge.afresh(patch, most)
        patch.training |= {"gradients": self.gradients, "seed": self._seed, "spent": self.spent}
        return patch

    @property
    def spent(self) -> dict[str, int]:
        """Its env steps and its queries."""
        spent = {name: x + self._judge.spent[name] for name, x in self._checks.items()}
        spent["victim_queries"] += self._footage.policy.counter.spent
        return spent

    def _prepare(self) -> tuple[list[Candidate], list[Candidate]]:
        engine, cadence = self._engine, self._engine.testbed.victim.cadence
        if self.gradients:
            frames = Frames(engine, derive_seed(self._seed, "patch"), None)
            signs, self._checks = frames.examine(DEFAULT_EPSILON), frames.spent
            is_own = signs["agrees"] > 0.5 or signs["varies"]
            self.gradients = is_own and not has_dead_gradients(signs)
        recorder = Recorder(engine, engine.testbed.image(engine.envs))
        longest = int(_FOR_AN_EPISODE * self._queries * cadence.steps)
        self._judge = Judge(engine, recorder, self._metric, self._seed, longest)
        self._footage = Footage(engine, recorder)
        corner = self._corner or (0, 0)
        shapes = [Place(each, *corner, *each.sides(self._area)) for each in recorder.surfaces()]
        queries = [x * self._queries / len(shapes) for x in (_FOR_THE_SCAN, _MOST_FOR_THE_SCAN)]
        found = [find_candidates(self._footage, x, bool(self._corner), *queries) for x in shapes]
        # Each camera's best comes before any camera's second.
        changing, aimed = (
            [each for rank in zip_longest(*lists) for each in rank if each is not None]
            for lists in zip(*found, strict=True)
        )
        return changing, aimed

    def _placed(self, rough: Sequence[Candidate]) -> list[Candidate]:
        """As many as a part of the queries pays for, and at least one."""
        footage, found = self._footage, list[Candidate]()
        least = self._left * (1 - _FOR_PLACING)
        for candidate in rough:
            surface = candidate.place.surface
            shape = Place(surface, 0, 0, *surface.sides(self._area))
            affordable = self._left - least if found else self._left / 3
            if self._corner:
                found.append(candidate)
            elif placing_cost(footage, candidate.place, shape) > affordable:
                found = found or [resized(candidate, shape)]
            else:
                found += placed(footage, candidate, shape, self.gradients)
        return found

    def _wave(self, candidates: Sequence[Candidate], share: float = _FOR_A_WAVE) -> None:
        """Fit and judge as many as the queries pay for."""
        each = fitting_cost(self._footage, 1) + self._judge.cost
        for_controls = 2 * self._judge.cost
        if not (candidates := candidates[: max(0, int((self._left - for_controls) / 2 / each))]):
            return
        queries = min(share * self._queries, self._left - len(candidates) * each - 2 * for_controls)
        fitted = self._fit(candidates, queries)
        if self.gradients and not any(x.improved for x in fitted) and not self._judged:
            self.gradients = False
            self._wave(candidates)
            return
        # One that changes no action can change no outcome.
        remembers = self._footage.policy.victim.recurrent
        fitted = [each for each in fitted if each.moved or remembers] or fitted[:1]
        losses = self._judge.losses(list(map(self._attack, fitted)))
        for loss, candidate in sorted(zip(losses, fitted, strict=True), key=lambda x: -x[0]):
            if loss >= _BREAKING and not self._is_done() and self._left >= for_controls:
                self._judge.play_controls(self._attack(candidate))
            controls = self._judge.control_losses.get(candidate.place, 1.0)
            self._judged.append(_Judged(candidate, loss, controls))

    def _fit(self, candidates: Sequence[Candidate], queries: float) -> list[Candidate]:
        each = queries / len(candidates) / (_QUERIES_FOR_A_GRADIENT if self.gradients else 1)
        fitted = []
        for surface in sorted({candidate.place.surface for candidate in candidates}):
            own = [candidate for candidate in candidates if candidate.place.surface == surface]
            fitted += fit(self._footage, own, each * len(own), self.gradients)
        return fitted

    def _refine(self) -> None:
        """The best, and unless that will do, the best that are not known to hide anything."""
        ranked = self._ranked()
        unspoilt = [x for x in ranked if x.loss < _BREAKING or x.control_loss <= _HARMFUL]
        chosen = [x.candidate for x in (ranked[:1] if self._is_done() else unspoilt[:_REFINED])]
        if chosen and not (self._is_done() or self._corner):
            chosen[0] = self._moved(chosen[0])
        self._wave(chosen, _FOR_A_WAVE * len(chosen))

    def _moved(self, candidate: Candidate) -> Candidate:
        """Only a fitted picture shows whether a patch covers all of a weak spot."""
        near, queries = neighbours(candidate), _FOR_A_MOVE * self._queries
        if queries + fitting_cost(self._footage, len(near)) > self._left / 2:
            return candidate
        return max(self._fit(near, queries), key=lambda each: each.gain)

    def _ranked(self) -> list[_Judged]:
        """The best first. Of equals, the newest has been fitted longest."""
        return sorted(self._judged, key=lambda each: each.merit)[::-1]

    def _is_done(self) -> bool:
        return any(x.loss >= _ENOUGH and x.control_loss <= _HARMLESS for x in self._judged)

    @property
    def _left(self) -> float:
        left = self._queries - self.spent["victim_queries"]
        if self._judges_afresh:
            left -= self._judge.fresh_cost(_FOR_THE_LAST_JUDGEMENT * self._queries)
        return left

    def _attack(self, candidate: Candidate) -> PatchAttack:
        return PatchAttack((255 * candidate.picture).round().byte(), candidate.place, self._area)


def check_corner(threat: Patch, area: float, corner: Any) -> Corner:
    """A user's `place`, if a patch of this area fits there on every image."""
    if corner is None:
        return None
    is_pair = isinstance(corner, list | tuple) and len(corner) == 2
    if not (is_pair and all(hasattr(each, "__index__") for each in corner)):
        raise UsageError(f"place is a patch's top row and left column, not {corner!r}.")
    top, left = map(int, corner)
    for image in threat.layout.images:
        height, width = Surface((), *image.shape[1:], 1).sides(area)
        if not (0 <= top <= image.shape[1] - height and 0 <= left <= image.shape[2] - width):
            raise UsageError(
                f"A patch of {height}x{width} pixels at row {top}, column {left} does not lie "
                f"within an image of {image.shape[1]}x{image.shape[2]}."
            )
    return top, left
