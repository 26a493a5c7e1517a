"""An audit's attacks: cheap scouts to find a break, and the strongest to rule it out."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from gymnasium.spaces import Discrete

from adversarial_gym.attacks.registry import ATTACK_NAMES, CONTROLS, TRAINED
from adversarial_gym.attacks.trained import TrainedAttack
from adversarial_gym.auditing.evidence import Evidence
from adversarial_gym.auditing.jobs import Trial
from adversarial_gym.auditing.settings import needs
from adversarial_gym.evaluation.screening import GRADIENT_FAMILY, SCORE_FAMILY
from adversarial_gym.evaluation.sequential import LEAST_EPISODES
from adversarial_gym.victims.access import Access

_SCOUT_QUERIES, _LEAST_SEARCH_QUERIES = 6, 100
_WHITE = Access.GRADIENTS | Access.CRITIC


class Arsenal:
    """Its trials have no ε yet, unless one is asked for."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence, context = evidence, evidence.context
        self._context, self._settings = context, context.settings
        self.access = context.testbed.victim.access(context.action_space)
        self.own = [Trial(label, own=True) for label in context.given]
        self.chooses = self._settings.attacks is None
        """Whether the user left the choice to the audit."""
        kinds = {each.kind for each in context.given.values() if isinstance(each, TrainedAttack)}
        self.names = [
            name
            for name in (ATTACK_NAMES if self.chooses else self._settings.attacks or ())
            if name not in (*CONTROLS, *kinds) and needs(name) in self.access
        ]
        self.controls = [Trial(name) for name in CONTROLS]
        self.screen: Mapping[str, Any] = {}
        self.distrusts_gradients = self.widened = self.frugal = False

    @property
    def controls_only(self) -> bool:
        """Whether there is nothing else to play."""
        return not (self.names or self.own)

    def is_white_box(self, trial: Trial) -> bool:
        """Whether it needs the victim's gradients or its critic."""
        needed = self._context.given[trial.attack].needs if trial.own else needs(trial.attack)
        return bool(needed & _WHITE)

    @property
    def has_white_box(self) -> bool:
        """Whether any such attack is wanted."""
        return any(map(self.is_white_box, (*map(Trial, self.names), *self.own)))

    def to_screen(self) -> tuple[str, ...]:
        """A search on scores is screened beside any gradients, as a check on them."""
        if not self.chooses:
            return ("pgd", "square") if self.has_white_box else ()
        return tuple(name for name in (*GRADIENT_FAMILY, *SCORE_FAMILY) if name in self.names)

    def grid(self, epsilon: float) -> list[Trial]:
        """Every attack at its own settings, and with each objective that aims at harm."""
        trials = [self._named(name, epsilon) for name in self.names] + self.own
        if self.chooses and "pgd" in self.names:
            trials += [
                Trial("pgd").using(objective=aim) for aim in ("worst", "hold", "hold-opposite")
            ]
        return [trial.at(epsilon) for trial in self._usable(trials)]

    def scouts(self, white_box: bool) -> list[Trial]:
        """For one access alone."""
        top = self._settings.ladder[-1]
        if not self.chooses:
            trials = [self._named(name, top) for name in self.names]
        elif white_box and "pgd" in self.names:
            harms = [Trial("pgd").using(objective=aim) for aim in ("hold", "hold-opposite")]
            worst = (
                Trial("critic") if "critic" in self.names else Trial("pgd").using(objective="worst")
            )
            trials = [each.using(queries=_SCOUT_QUERIES) for each in (Trial("pgd"), *harms, worst)]
        else:
            learner = "seba" if self.access else "optimal"  # which makes no probes
            # A discrete action flips early in training, and a continuous one moves ever further.
            brief = learner == "seba" and isinstance(self._context.action_space, Discrete)
            brief = brief and not self._settings.thorough
            trials = [Trial(learner, trained_at=top, brief=brief)] if learner in self.names else []
        return [t for t in self._usable([*trials, *self.own]) if self.is_white_box(t) == white_box]

    def strongest(self, white_box: bool, epsilon: float) -> list[Trial] | None:
        """The full effort, likeliest to succeed first. `None` if the budget cannot pay for it."""
        searches = self.distrusts_gradients or (
            self.chooses and not white_box and bool(self.access)
        )
        trials = self._searches() if searches else []
        if trials is None:
            return None
        if self._settings.thorough or not self.chooses:
            trials += self.grid(epsilon)
        elif white_box:
            trials += self._usable(self._gradient_attacks(epsilon))
        else:
            trials += [self._named(t.attack, epsilon) for t in self.scouts(False) if not t.own]
        if self.widened and white_box:
            trials += self._usable(list(map(Trial, GRADIENT_FAMILY)))
        wanted = (
            t for t in (*trials, *self._usable(self.own)) if white_box or not self.is_white_box(t)
        )
        return list(dict.fromkeys(trial.at(epsilon) for trial in wanted))

    def lead(self, family: Sequence[str]) -> Trial:
        """The family's first, unless another moved stored frames a quarter further."""
        gains = {name: sum(self.screen.get("gains", {}).get(name, [0])) for name in family}
        best = max(family, key=gains.__getitem__)
        return Trial(best if gains[best] > 1.25 * max(0, gains[family[0]]) else family[0])

    def _gradient_attacks(self, epsilon: float) -> list[Trial]:
        """The best on stored frames, and the scout that did most harm, with all of its queries."""
        evidence, scouts = self._evidence, [t for t in self.scouts(True) if not t.own]
        played = [t for t in evidence.trials() if t.at(0) in scouts]
        trials = [
            self.lead(GRADIENT_FAMILY),
            *[Trial("apgd")] * bool(self.screen.get("noisy_network")),
        ]
        nearest = sorted(
            played, key=lambda t: (max(epsilon / t.epsilon, t.epsilon / epsilon), -evidence.loss(t))
        )
        for scout in nearest[:1]:
            options = tuple(each for each in scout.options if each[0] != "queries")
            trials.append(Trial(scout.attack, options=options))
        return trials

    def _searches(self) -> list[Trial] | None:
        """With as many of their queries as the budget can confirm."""
        evidence, scored = self._evidence, Access.SCORES in self.access
        other = self.lead(SCORE_FAMILY) if scored else Trial("steer").using(objective="change")
        episodes = 2 * evidence.look_size + LEAST_EPISODES + 2
        left = min(
            evidence.left("victim_queries"), evidence.base_queries if self.frugal else math.inf
        )
        affordable = int(left / (episodes * evidence.length))
        if self._settings.thorough:
            return [Trial("steer"), other]
        if affordable < _LEAST_SEARCH_QUERIES:
            return None
        affordable -= affordable % 50
        full = {
            each: getattr(self._context.attack(each), "queries", 0)
            for each in (Trial("steer"), other)
        }
        return [t.using(queries=affordable) if affordable < most else t for t, most in full.items()]

    def _named(self, name: str, epsilon: float) -> Trial:
        return Trial(name, trained_at=epsilon if name in TRAINED else None)

    def _usable(self, trials: Sequence[Trial]) -> list[Trial]:
        """With no gradient at all, a gradient attack would only play noise."""
        dead = self.screen.get("sloped") == 0
        return [trial for trial in trials if not (dead and self.is_white_box(trial))]
