"""An audit under any threat: a search, the user's gates, the controls, and pictures."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from adversarial_gym.auditing.evidence import Evidence
from adversarial_gym.auditing.findings import Findings
from adversarial_gym.auditing.trials import CLEAN, Job, Steps, Trial
from adversarial_gym.auditing.tuning import TUNING
from adversarial_gym.playing.outcomes import Metric
from adversarial_gym.reporting.gate import Gate, Ruling
from adversarial_gym.reporting.report import FAILURE


class Audit(ABC):
    """It has findings wherever its steps are stopped."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.why: list[Findings] = []
        self.pictures: dict[str, bytes] = {}
        self.is_finished = False

    @abstractmethod
    def search(self) -> Steps[None]:
        """Find the brackets."""

    @abstractmethod
    def prepare_gate(self, strengths: Mapping[str, Any]) -> Steps[None]:
        """Give a first look to all that a gate at these strengths is about."""

    @abstractmethod
    def rows(self) -> dict[Trial, Findings]:
        """All that was played."""

    @abstractmethod
    def findings(self, rows: Mapping[Trial, Findings]) -> Findings:
        """What is known now."""

    @abstractmethod
    def so_far(self) -> str:
        """The same in a few words."""

    @abstractmethod
    def illustrate(self) -> Steps[None]:
        """Fill in `why` and `pictures`."""

    def steps(self, gates_for: Callable[[Metric], list[Gate]]) -> Steps[None]:
        """All of the work."""
        yield from self.search()
        if (gates := gates_for(self.evidence.metric)) and self.evidence.has_skill:
            self.evidence.raise_limits(TUNING.gate_budget)
            for gate in gates:
                yield from self._decide(gate)
        yield from self.play_controls()  # only now, as a gate may have found a milder break
        yield from self.illustrate()
        self.is_finished = True

    def play_controls(self) -> Steps[None]:
        """Those that each break must be set beside, under a threat that has any."""
        yield from ()

    def draw(
        self, shown: Mapping[str, Job], broken: Mapping[str, Trial], weakest: Trial | None
    ) -> Steps[None]:
        """Pictures of the `shown`, why each of the `broken` failed, and a film of the weakest."""
        evidence = self.evidence
        diagnoses = {title: evidence.diagnosis(trial) for title, trial in broken.items()}
        jobs = {f"why {title}": job for title, job in diagnoses.items()} | dict(shown)
        if weakest is not None:
            jobs = {FAILURE: evidence.diagnosis(weakest)._replace(kind="replay"), **jobs}
        yield list(jobs.values())
        self.why = [
            {"title": title, "metric": evidence.metric.name, "values": self._values(job)}
            | {k: x for k, x in outcome[0].items() if k not in evidence.spent}
            for title, job in diagnoses.items()
            if (outcome := evidence.outcomes.get(job))
        ]
        drawn = {k: evidence.outcomes[x][1] for k, x in jobs.items() if x in evidence.outcomes}
        self.pictures = {k: x["picture"].numpy().tobytes() for k, x in drawn.items() if x}

    def _values(self, job: Job) -> list[float]:
        """Of its episode, and of the unattacked one from the same seed."""
        evidence = self.evidence
        episodes = (evidence.episodes(each) for each in (job.trial, CLEAN))
        return [evidence.metric.value(x[job.episode]) for x in episodes if job.episode in x]

    def _decide(self, gate: Gate) -> Steps[None]:
        """Play what the report's own gate says is missing, until nothing is or it has failed."""
        evidence = self.evidence
        if self._rule(gate)[0].has_failed:
            return
        yield from self.prepare_gate(gate.strengths)
        while True:
            ruling, trials = self._rule(gate)
            wave = []
            for row, needed in ruling.open_rows:
                trial, done = trials[id(row)], len(row["episodes"])
                more = int(min(max(needed - done, 2, done // 8), max(done, TUNING.largest_look)))
                if needed > TUNING.most_for_a_gate or not evidence.affords([trial], more):
                    return
                wave += evidence.more(trial, more)
            if not wave:
                return
            yield wave

    def _rule(self, gate: Gate) -> tuple[Ruling, dict[int, Trial]]:
        found = self.findings(rows := self.rows())
        found |= {"threat": self.evidence.settings.threat, "unfinished": None, "inherited": []}
        trials = {id(row): trial for trial, row in rows.items()} | {id(found["clean"]): CLEAN}
        return gate.rule(found), trials
