"""The editor's language. An instruction is phrases joined by `and`, each a list of clauses."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from adversarial_gym.edits.back_ends.procedural import effects
from adversarial_gym.edits.back_ends.procedural.backdrops import PLACES
from adversarial_gym.edits.back_ends.procedural.effects import Effect

RUNGS, MOST_CLAUSES = 4, 3
OPENINGS = {"material": "make the subject ", "background": "show it ", "weather": "shoot it "}
_SIZES = ("slight", "moderate", "strong", "severe")
_DEGREES = ("slightly", "rather", "very", "extremely")
_DENSITIES = ("light", "moderate", "heavy", "very heavy")
_HUES = {"red": 35, "yellow": 92, "green": 145, "blue": 272}


@dataclass(frozen=True, eq=False)
class Kind:
    """One kind of change. A phrase has at most one of each `slot`."""

    name: str
    strategy: str
    slot: str
    template: str
    words: Sequence[str]
    """For each strength, mildest first. With one word, it has only its full strength."""
    effect: Effect | None
    """`None` for a backdrop, whose picture the editor holds."""
    needs: str | None = None
    """What must be true of the `Scene`."""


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


# In the order in which light meets them.
KINDS = (
    *(
        Kind(f"{name} paint", "material", "surface", "{}", [name], effects.paint(hue), "painted")
        for name, hue in _HUES.items()
    ),
    Kind("a dusty subject", "material", "surface", "{} dusty", _DEGREES, effects.dusty),
    Kind("a bleached subject", "material", "surface", "{} bleached", _DEGREES, effects.bleached),
    Kind("a wet subject", "material", "surface", "{} wet", _DEGREES, effects.wet),
    *(
        Kind(each, "background", "behind", "in front of {}", [each], None, "has_edges")
        for each in PLACES
    ),
    Kind(
        "shallow focus",
        "background",
        "behind",
        "against a {} blurred background",
        _DEGREES,
        effects.shallow_focus,
        "has_edges",
    ),
    Kind(
        "a dark background",
        "background",
        "behind",
        "against a {} dark background",
        _DEGREES,
        effects.shade,
    ),
    Kind("fog", "weather", "air", "in {} fog", _DENSITIES, effects.fog, "outdoors"),
    Kind("haze", "weather", "air", "in {} dusty haze", _DENSITIES, effects.dust, "outdoors"),
    Kind("rain", "weather", "air", "in {} rain", _DENSITIES, effects.rain, "outdoors"),
    Kind("lamplight", "weather", "light", "in {} warm lamplight", _DEGREES, effects.lamplight),
    Kind("twilight", "weather", "light", "in {} blue twilight", _DEGREES, effects.twilight),
    Kind(
        "fluorescent light",
        "weather",
        "light",
        "in {} green fluorescent light",
        _DEGREES,
        effects.fluorescence,
    ),
    Kind("dim light", "weather", "light", "in {} dim light", _DEGREES, effects.darkness),
    Kind("overexposure", "weather", "light", "with {} overexposure", _SIZES, effects.overexposure),
    Kind("glare", "weather", "light", "with {} glare", _SIZES, effects.glare),
    Kind(
        "tilt to the left",
        "weather",
        "framing",
        "with a {} tilt to the left",
        _SIZES,
        effects.tilt_left,
        "central",
    ),
    Kind(
        "tilt to the right",
        "weather",
        "framing",
        "with a {} tilt to the right",
        _SIZES,
        effects.tilt_right,
        "central",
    ),
    Kind("motion blur", "weather", "lens", "with {} motion blur", _SIZES, effects.panning),
    Kind("camera shake", "weather", "lens", "with {} camera shake", _SIZES, effects.shaking),
    Kind("defocus", "weather", "lens", "{} out of focus", _DEGREES, effects.defocus),
    Kind("a misted lens", "weather", "lens", "through a {} misted lens", _DEGREES, effects.mist),
    Kind("sensor noise", "weather", "sensor", "with {} sensor noise", _SIZES, effects.noise),
    Kind("compression", "weather", "sensor", "with {} compression", _SIZES, effects.compression),
    Kind("faded colours", "weather", "sensor", "in {} faded colours", _DEGREES, effects.fading),
)
_CLAUSES = {
    (kind.strategy, (clause := Clause(kind, rung)).text): clause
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
    for strategy, opening in OPENINGS.items():
        keys = [(strategy, each) for each in text.removeprefix(opening).split(", ")]
        if text.startswith(opening) and all(key in _CLAUSES for key in keys):
            return [_CLAUSES[key] for key in keys]
    return []


def milder_phrases(text: str) -> Iterator[str]:
    """Without each clause in turn, and then with each one a rung lower."""
    clauses = read_phrase(text)
    for spared in clauses if len(clauses) > 1 else ():
        yield write_phrase(each for each in clauses if each is not spared)
    for lowered in sorted((each for each in clauses if each.rung > 1), key=lambda x: -x.rung):
        yield write_phrase(x._replace(rung=x.rung - (x is lowered)) for x in clauses)


def compose_phrase(weights: Mapping[Kind, float], rungs: int, rng: np.random.Generator) -> str:
    """The weightiest kinds, each of another slot, share about so many rungs."""
    chosen: dict[str, Kind] = {}
    for kind in sorted(weights, key=weights.__getitem__, reverse=True):
        chosen.setdefault(kind.slot, kind)
    kinds = list(chosen.values())[: min(MOST_CLAUSES, rungs)]
    shares = np.exp([weights[kind] - weights[kinds[0]] for kind in kinds])
    counts = 1 + rng.multinomial(rungs - len(kinds), shares / shares.sum())
    if len(kinds) == 1:  # the rungs are meant for three
        counts = np.ceil(counts / MOST_CLAUSES)
    return write_phrase(
        Clause(kind, min(int(count), len(kind.words)))
        for kind, count in zip(kinds, counts, strict=True)
    )
