"""One agent under several attacks, on the same seeds and at the same budget."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from adversarial_gym.attacks.loading import AttackLike, load_attack
from adversarial_gym.attacks.patch import PatchAttack
from adversarial_gym.attacks.trained import TrainedAttack
from adversarial_gym.evaluation import image_metrics
from adversarial_gym.evaluation.evaluate import Evaluation, condition_of, measure
from adversarial_gym.evaluation.frames import FrameRecorder
from adversarial_gym.playing.conditions import CLEAN, Condition
from adversarial_gym.playing.outcomes import RETURN, Metric
from adversarial_gym.playing.pool import Pool
from adversarial_gym.runtime.progress import progress_bar
from adversarial_gym.spaces.target import Target
from adversarial_gym.threats.linf import DEFAULT_EPSILON

_OPENING_STEPS = 120
_SAMPLED_FRAMES = 256


@dataclass(frozen=True)
class Row:
    name: str
    evaluation: Evaluation
    opening: Sequence[np.ndarray]
    """Of the first episode, as `FrameRecorder` holds it."""
    image_measures: Mapping[str, Any]

    def summary(self) -> dict[str, Any]:
        """As `--json` prints it."""
        result = self.evaluation
        moments = {"mean": result.mean, "std": result.std, "interval": result.interval}
        moments["success_rate"] = result.success_rate
        return {"attack": self.name, **moments, **asdict(result), **self.image_measures}


def compare_attacks(
    pool: Pool,
    sources: Mapping[str, tuple[AttackLike, Mapping[str, Any]]],
    seeds: Sequence[int],
    epsilon: float | None,
    threat: str,
    target: Target | None,
    with_fid: bool,
    metric: Metric = RETURN,
) -> tuple[float, list[Row]]:
    """The budget, and a row for the clean run and then for each source with its options."""
    engine, layout = pool.engine, pool.engine.testbed.image(pool.engine.envs)
    if epsilon is None:  # controls only mean something at the trained attack's own budget
        attacks = (load_attack(source, **options) for source, options in sources.values())
        trained = (attack.epsilon for attack in attacks if isinstance(attack, TrainedAttack))
        epsilon = next(trained, DEFAULT_EPSILON)
    conditions = [("clean", CLEAN)]  # all are built first, to refuse now what would fail later
    for name, (source, options) in sources.items():
        budget = {} if isinstance(source, PatchAttack) else {"epsilon": epsilon}
        conditions.append(
            (name, condition_of(engine, source, threat, target, budget | {**options}))
        )
    features = image_metrics.inception_features(engine.testbed.device) if with_fid else None

    def run(name: str, condition: Condition) -> Row:
        share = math.ceil(_SAMPLED_FRAMES / len(seeds))
        frames = {
            seed: FrameRecorder(layout, _OPENING_STEPS * (seed == seeds[0]), share)
            for seed in seeds[:_SAMPLED_FRAMES]
        }
        with progress_bar(name, len(seeds)) as report:
            result, recorded = measure(pool, condition, seeds, target, report, None, frames, metric)
        clean, seen = np.concatenate([each.pairs() for each in recorded], 1)[:, :_SAMPLED_FRAMES]
        measures = {"psnr": image_metrics.psnr(clean, seen), "fid": None, "frames": len(clean)}
        if features is not None and condition.attack is not None and len(clean) > 1:
            measures["fid"] = image_metrics.fid(clean, seen, features)
        return Row(name, result, recorded[0].opening, measures)

    return epsilon, [run(*each) for each in conditions]
