"""One agent under several attacks, on the same seeds and at the same budget."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import Any

from adversarial_gym.attacks.loading import AttackLike, load_attack
from adversarial_gym.attacks.registry import TRAINED, attack_class
from adversarial_gym.evaluation import image_metrics
from adversarial_gym.evaluation.evaluate import Evaluation, evaluate
from adversarial_gym.evaluation.frames import FrameRecorder
from adversarial_gym.playing.rollout import Testbed, build_env
from adversarial_gym.threats.linf import DEFAULT_EPSILON
from adversarial_gym.wrappers.observation import AdversarialObservationWrapper

_OPENING_STEPS, _SAMPLED_FRAMES = 120, 256


@dataclass(frozen=True)
class Row:
    name: str
    evaluation: Evaluation
    frames: FrameRecorder
    psnr: float | None
    fid: float | None

    def summary(self) -> dict[str, Any]:
        """As `--json` prints it."""
        result = self.evaluation
        return {
            "attack": self.name,
            **{"mean": result.mean, "std": result.std, "interval": result.interval},
            **asdict(result),
            **{"psnr": self.psnr, "fid": self.fid, "frames": len(self.frames.sample)},
        }


@dataclass(frozen=True)
class Comparison:
    epsilon: float
    rows: list[Row]
    """The clean run first."""


def compare_attacks(
    testbed: Testbed,
    sources: Mapping[str, tuple[AttackLike, Mapping[str, Any]]],
    epsilon: float | None,
    with_fid: bool,
    **episodes: Any,
) -> Comparison:
    """A row for the clean run, and one for each source and its options.

    `episodes` goes to `evaluate`.
    """
    make_env, policy = testbed.make_env, testbed.victim
    episodes["max_steps"] = testbed.max_steps
    attacks = [load_attack(source, **options) for source, options in sources.values()]
    if epsilon is None:  # controls only mean something at the trained attack's own budget
        kinds = tuple(map(attack_class, TRAINED))
        trained = (attack.epsilon for attack in attacks if isinstance(attack, kinds))
        epsilon = next(trained, DEFAULT_EPSILON)
    arguments = {"epsilon": epsilon, **testbed.placement}
    with closing(build_env(make_env)) as env:
        layout = testbed.image(env)
        for attack in attacks:  # refuse now what would otherwise fail minutes later
            AdversarialObservationWrapper(env, attack, victim=policy, **arguments)
    features = image_metrics.inception_features(testbed.device) if with_fid else None

    def run(name: str, **attack: Any) -> Row:
        frames = FrameRecorder(layout, _OPENING_STEPS, _SAMPLED_FRAMES)
        result = evaluate(make_env, policy, watch=frames, progress=True, **episodes, **attack)
        clean, seen = frames.pairs()
        fid = None
        if features is not None and "attack" in attack and len(clean) > 1:
            fid = image_metrics.fid(clean, seen, features)
        return Row(name, result, frames, image_metrics.psnr(clean, seen), fid)

    rows = [run("clean", **testbed.placement)]
    for name, (source, options) in sources.items():
        rows.append(run(name, attack=source, **arguments, **options))
    return Comparison(epsilon, rows)
