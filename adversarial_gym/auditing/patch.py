"""The audit of patches: one is trained for each area that the search asks about."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from adversarial_gym.adversaries.patch.search import USUAL_QUERIES, PatchSearch, check_corner
from adversarial_gym.attacks.attack import Attack
from adversarial_gym.attacks.patch import PATCH_CONTROLS, PatchAttack
from adversarial_gym.attacks.registry import require_access
from adversarial_gym.auditing.attack_audit import AttackAudit
from adversarial_gym.auditing.bracket import BLACK_BOX, WHITE_BOX, Bracket
from adversarial_gym.auditing.evidence import Evidence
from adversarial_gym.auditing.jobs import Context, Outcome
from adversarial_gym.auditing.plan import Plan
from adversarial_gym.auditing.trials import Job, Steps, Trial
from adversarial_gym.auditing.tuning import TUNING
from adversarial_gym.playing.engine import Engine
from adversarial_gym.threats.patch import Patch
from adversarial_gym.victims.access import Access

_PATCHES = {BLACK_BOX: "patch", WHITE_BOX: "gradient-patch"}


@dataclass(frozen=True)
class PatchContext(Context):
    def attack(self, trial: Trial) -> Attack:
        patch: Any = self._attacks[trial.training or trial]
        return patch.control(name) if (name := dict(trial.options).get("control")) else patch

    def learn(self, training: Trial, outcome: Outcome) -> None:
        self._attacks[training] = PatchAttack.of_stored(outcome[0]["attack"], outcome[1])

    @property
    def _most_queries(self) -> float:
        return min(USUAL_QUERIES * max(1, self.settings.budget), self.max_queries / 4)

    def training_queries(self, trial: Trial) -> float:
        return min(super().training_queries(trial), self._most_queries)

    def is_white_box(self, trial: Trial) -> bool:
        """Anybody can put up a control, wherever its place came from."""
        return trial.attack == _PATCHES[WHITE_BOX] and "control" not in dict(trial.options)

    def label(self, trial: Trial) -> str:
        control = dict(trial.options).get("control")
        if control and trial.attack == _PATCHES[WHITE_BOX]:
            return f"{control} (where the {trial.attack} was)"
        return control or trial.attack

    def controls(self, trial: Trial) -> list[Trial]:
        return [trial.using(control=name) for name in PATCH_CONTROLS]

    def describe(self, trial: Trial) -> dict[str, Any]:
        patch: Any = self.attack(trial)
        return {"place": patch.stored()[0]["place"], "picture": patch.picture.tolist()}

    def work(self, jobs: Sequence[Job], home: Path | None) -> Callable[[Engine], list[Outcome]]:
        if (job := jobs[0]).kind != "train":
            return super().work(jobs, home)
        search = partial(
            PatchSearch,
            area=job.trial.strength,
            corner=self.settings.place,
            gradients=self.is_white_box(job.trial),
            metric=self.metric,
            queries=self._most_queries,
            seed=self.settings.seed,
        )
        return partial(_train, search)


class PatchAudit(AttackAudit):
    def __init__(self, evidence: Evidence) -> None:
        has_gradients = Access.GRADIENTS in evidence.context.access
        ladder = evidence.context.threat.ladders(evidence.settings.areas)[0].strengths
        likeliest = min(ladder, key=lambda area: abs(area - TUNING.likeliest_area))
        super().__init__(evidence, {})
        trials: tuple[Trial, ...] = ()
        for access in (BLACK_BOX, WHITE_BOX) if has_gradients else (BLACK_BOX,):
            # Gradients may be masked in just the place that matters, so they never vouch alone.
            trials = Trial(_PATCHES[access], refits=True), *trials
            plan = Plan(cheap=trials[:1], strongest=trials, white_box=access == WHITE_BOX)
            self.brackets[access] = Bracket(ladder, plan, evidence, ladder.index(likeliest))

    def search(self) -> Steps[None]:
        evidence, black, white = self.evidence, self.brackets[BLACK_BOX], self.widest
        if not (yield from evidence.begin()):
            return
        evidence.raise_limits(TUNING.patch_budget)
        if white is not black:  # it takes longest, so it is trained meanwhile
            first = black.plan.cheap[0].at(black.strengths[black.guess or 0])
            evidence.ahead = evidence.training_jobs(first)
        yield from evidence.find_floor()
        yield from white.search()
        if white is not black:
            yield from evidence.finish_ahead()
            yield from evidence.look([first])
            if white.survived is not None:
                black.lowest = white.survived + 1
            if white.broken is not None or white.survived is None:
                yield from black.find_break()
                yield from black.find_survival(above=white.survived)
            yield from white.search()  # a break without gradients may have opened a rung
        yield from self.settle()


def prepare(context: Context, engine: Engine) -> PatchAudit:
    """Every mistake that can be named before the work is named here."""
    settings, threat = context.settings, context.threat
    assert isinstance(threat, Patch)
    require_access("A patch", Access.ACTIONS, engine.testbed.victim, context.action_space)
    ((_, ladder),) = threat.ladders(settings.areas)
    settings = replace(settings, place=check_corner(threat, ladder[-1], settings.place))
    return PatchAudit(Evidence(PatchContext(**vars(replace(context, settings=settings)))))


def _train(make_search: Callable[[Engine], PatchSearch], engine: Engine) -> list[Outcome]:
    search = make_search(engine)
    details, tensors = search.run().stored()
    return [({**search.spent, "warnings": [], "attack": details}, tensors)]
