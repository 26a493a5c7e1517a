"""Learning which steps matter, by showing the agent another moment's frame on random steps.

That needs no attack and no gradient, and it also finds a step whose frame is only remembered.
"""

from collections.abc import Sequence
from itertools import chain
from statistics import fmean
from typing import Any, NamedTuple

import scipy
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from adversarial_gym.attacks.attack import BuiltIn
from adversarial_gym.attacks.context import AttackContext
from adversarial_gym.attacks.timed import (
    BURSTS,
    CONFIDENT,
    FIRST,
    LEARNED,
    Timings,
    describe_steps,
)
from adversarial_gym.evaluation.screening import Frames
from adversarial_gym.playing.conditions import Condition
from adversarial_gym.playing.engine import Engine, Request, work_of
from adversarial_gym.playing.outcomes import RETURN, Episode, Metric
from adversarial_gym.runtime.seeding import derive_seed, seeded_globals
from adversarial_gym.threats.linf import Linf
from adversarial_gym.victims.access import Access

_SWAP_CHANCE = 0.2  # with more, most episodes of a fragile agent would fail anyway
_STORED_VALUES = 2**21  # of the frames that are swapped in
_FEWEST_FRAMES, _MOST_FRAMES = 8, 64
_FEWEST_EPISODES, _MOST_EPISODES = 4, 400
_REFERENCE_SHARE = 0.25  # of as many episodes, unattacked
_MOST_REFERENCES = 16
_DISCOUNTS = (0, 0.9)  # harm comes at once or soon, or else it shows only in the outcome
_SHRINKAGE = 0.02  # of ridge regression, for each step
_CONVINCING = 3  # standard errors, on episodes that the fit has not seen


class _Log(NamedTuple):
    """The steps of one episode that the agent read."""

    episode: Episode
    steps: Tensor
    described: Tensor
    swapped: Tensor


class _Swapper(BuiltIn):
    """It notes each step, and at random shows a stored frame that calls for another action."""

    needs, uses = Access.ACTIONS, Access.SCORES

    def __init__(self, frames: Frames, chance: float) -> None:
        self._images, self._chance = frames.images, chance
        self._actions = frames.policy.codec.executed(frames.context.query(frames.images))

    def propose(self, images: Tensor, context: AttackContext) -> Tensor:
        described = describe_steps(images, outputs := context.query(images), context)
        apart = torch.cdist(context.actions.executed(outputs), self._actions)
        others = ((apart + 0.1) * context.uniform(apart).abs()).argmax(1)
        for row, history in enumerate(context.histories):
            if swapped := history.key("swap") < self._chance * 2**32:
                images[row] = self._images[others[row]]
            history.memory.setdefault("log", []).append((history.step, described[row], swapped))
        return images


def learn_timings(
    engine: Engine, metric: Metric, length: int, env_steps: int, limit: int | None, seed: int
) -> tuple[Timings, dict[str, int]]:
    """The timings, and the work that they took. `length` is about that of a clean episode."""
    victim, threat = engine.testbed.victim, Linf(engine.testbed.image(engine.envs))
    stored = min(_MOST_FRAMES, max(_FEWEST_FRAMES, _STORED_VALUES // threat.layout.space.low.size))
    count = min(_MOST_EPISODES, max(_FEWEST_EPISODES, env_steps // length))
    references = min(_MOST_REFERENCES, max(2, int(_REFERENCE_SHARE * count)))

    def play(chance: float, episodes: int) -> list[_Log]:
        condition = Condition(threat, 1.0, _Swapper(frames, chance))
        seeds = (derive_seed(seed, f"timing {chance}", number) for number in range(episodes))
        return _logs(engine, [Request(condition, each, limit) for each in seeds])

    with seeded_globals(derive_seed(seed, "timing")):
        frames = Frames(engine, derive_seed(seed, "timing"), threat, stored)
        checks = not (victim.recurrent or victim.cadence.frames or frames.varies())
        clean, swapped = play(0, references), play(_SWAP_CHANCE, count)
    described = torch.cat([log.described for log in (*clean, *swapped)])
    tensors = {"mean": described.mean(0), "std": described.std(0).nan_to_num().clamp(min=1e-4)}
    timings = Timings(fmean(log.episode.length for log in clean), checks, tensors)
    names = [BURSTS, FIRST]
    if Access.SCORES in victim.access(engine.envs.action_space) and described[:, 0].any():
        names.append(CONFIDENT)
    if (weights := _fit_harm(swapped, timings, metric)) is not None:
        tensors["weights"] = weights
        names.append(LEARNED)
    tensors |= {name: _reference(timings, name, clean) for name in names}
    work = work_of([log.episode for log in (*clean, *swapped)], victim.cadence)
    return timings, {name: spent + frames.spent[name] for name, spent in work.items()}


def _logs(engine: Engine, requests: Sequence[Request]) -> list[_Log]:
    steps = chain.from_iterable(engine.steps(requests))
    finished = {row.number: row for row, _ in steps if row.done}
    logs = []
    for _, row in sorted(finished.items()):
        numbers, described, swapped = zip(*row.history.memory["log"], strict=True)
        columns = torch.tensor(numbers), torch.stack(described), torch.tensor(swapped)
        logs.append(_Log(row.episode, *columns))
    return logs


def _reference(timings: Timings, name: str, logs: Sequence[_Log]) -> Tensor:
    """A row of signals for each episode, with -inf for the steps that cannot be attacked."""
    rows = [torch.full((log.episode.length,), -torch.inf) for log in logs]
    for row, log in zip(rows, logs, strict=True):
        row[log.steps] = timings.signal(name, log.steps, log.described)
    return pad_sequence(rows, batch_first=True, padding_value=-torch.inf)


def _fit_harm(logs: Sequence[_Log], timings: Timings, metric: Metric) -> Tensor | None:
    """Weights that predict what a swap costs, if any do so on other episodes too."""
    features = torch.cat([timings.features(log.steps, log.described) for log in logs]).double()
    swapped = torch.cat([log.swapped for log in logs]).double() - _SWAP_CHANCE
    inputs = torch.cat([features, swapped[:, None] * features], 1)
    is_odd = torch.cat([torch.full_like(log.swapped, n % 2) for n, log in enumerate(logs)])
    outcomes = torch.cat([_outcomes(log, metric) for log in logs])
    outcomes = ((outcomes - outcomes.mean(0)) / outcomes.std(0)).nan_to_num(0, 0, 0)

    def fit(rows: Any) -> tuple[Tensor, ...]:
        """For the usual outcome, and for what a swap adds to it."""
        own = inputs[rows]
        gram = own.T @ own + _SHRINKAGE * len(own) * torch.eye(own.shape[1])
        return torch.linalg.solve(gram, own.T @ outcomes[rows]).chunk(2)

    agreements = []
    for half in (is_odd, ~is_odd):
        usual, effect = (features[half] @ weights for weights in fit(~half))
        surprise = swapped[half, None] * (outcomes[half] - usual)
        agreements.append((surprise - surprise.mean(0)) * (effect - effect.mean(0)))
    agreement = torch.cat(agreements)
    evidence, best = (agreement.sum(0) / agreement.norm(dim=0)).nan_to_num().max(0)
    return -fit(slice(None))[1][:, best].float() if evidence > _CONVINCING else None


def _outcomes(log: _Log, metric: Metric) -> Tensor:
    """For each step, the episode's score and the discounted rewards from then on."""
    score = metric.score(metric.record(log.episode))
    columns = [torch.full((log.episode.length,), score, dtype=torch.float64)]
    for discount in _DISCOUNTS if metric == RETURN else ():
        to_go = scipy.signal.lfilter([1], [1, -discount], log.episode.rewards[::-1])
        columns.append(torch.from_numpy(to_go).flip(0))
    return torch.stack(columns, 1)[log.steps]
