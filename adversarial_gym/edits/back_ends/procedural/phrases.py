"""The editor's language. An instruction is phrases joined by `and`, each a list of clauses."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from adversarial_gym.edits.back_ends.procedural.kinds import KINDS, Kind

OPENINGS = {
    "material": "make the subject ",
    "background": "show it ",
    "weather": "shoot it ",
    "camera": "shoot it ",
}


class Clause(NamedTuple):
    kind: Kind
    rung: int
    """From 1."""

    @property
    def text(self) -> str:
        """As an instruction has it."""
        return self.kind.template.format(self.kind.words[self.rung - 1]).replace(" a ex", " an ex")

    @property
    def amount(self) -> float:
        """Up to 1."""
        return self.rung / len(self.kind.words)


_CLAUSES = {
    (clause := Clause(kind, rung)).text: clause
    for kind in KINDS
    for rung in range(1, len(kind.words) + 1)
}


def write_phrase(clauses: Iterable[Clause]) -> str:
    """Of one strategy."""
    ordered = sorted(clauses, key=lambda clause: KINDS.index(clause.kind))
    return OPENINGS[ordered[0].kind.strategy] + ", ".join(clause.text for clause in ordered)


def read_phrase(text: str) -> list[Clause]:
    """The inverse of `write_phrase`. Any other text has no clauses.

    >>> [(each.kind.name, each.amount) for each in read_phrase("shoot it in heavy fog")]
    [('fog', 0.75)]
    """
    for opening in OPENINGS.values():
        parts = text.removeprefix(opening).split(", ")
        if text.startswith(opening) and all(part in _CLAUSES for part in parts):
            return [_CLAUSES[part] for part in parts]
    return []


def milder_phrases(text: str) -> Iterator[str]:
    """Without each clause in turn, and then with each one a rung lower."""
    clauses = read_phrase(text)
    for spared in clauses if len(clauses) > 1 else ():
        yield write_phrase(each for each in clauses if each is not spared)
    for lowered in sorted((each for each in clauses if each.rung > 1), key=lambda x: -x.rung):
        yield write_phrase(x._replace(rung=x.rung - (x is lowered)) for x in clauses)
