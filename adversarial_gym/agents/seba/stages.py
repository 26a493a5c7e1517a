"""The two alternating stages: Algorithms 2 and 3."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import mean

import torch

from adversarial_gym.agents.replay import Batch, Replay
from adversarial_gym.agents.seba.collection import Rollout
from adversarial_gym.agents.seba.exploration import vary
from adversarial_gym.agents.seba.learner import Learner, Metrics, X

_RECENT_ANSWERS = 4096


def transitions(rollout: Rollout, discount: float, critic_sees: str) -> Batch:
    """Replay rows. A step cut off by a time limit or by the rollout's end has no known future."""
    rows = rollout.rows
    cut_off = rows["done"].clone()
    cut_off[-1] = True
    kept = (rows["terminated"] | ~cut_off).nonzero()[:, 0]
    after = (kept + 1).clamp(max=len(cut_off) - 1)
    return {
        **{key: rows[key][kept] for key in ("clean", "attacked", "extras", "action", "reward")},
        "image": rows[critic_sees][kept],
        "next_image": rows[critic_sees][after],
        "next_extras": rows["extras"][after],
        "next_action": rows["action"][after],
        "discount": discount * ~rows["terminated"][kept],
    }


def fit_critic(learner: Learner, replay: Replay, updates: int) -> Metrics:
    """Stage 1: the generator is frozen."""
    keys = "image extras action reward discount next_image next_extras next_action".split()
    size = learner.config.batch_size
    return _average(
        learner.update_critic(_move(replay.sample(size, *keys), learner)) for _ in range(updates)
    )


def fit_generator(learner: Learner, replay: Replay, latest: Rollout, updates: int) -> Metrics:
    """Stage 2: the critic is frozen. Each update spends one batch of victim queries."""
    task, size = learner.task, learner.config.batch_size
    answers: list[Batch] = []

    def update() -> Metrics:
        batch, states = _sample_states(replay, latest, size, task.probe.victim.recurrent)
        batch = _move(batch, learner)
        changes = learner.generator(task.layout.to_images(batch["clean"]))
        shown = changes.detach() if learner.as_printed else vary(changes.detach())
        batch["attacked"] = task.deliver(batch["clean"], shown)
        batch["action"] = task.ask(batch["attacked"], batch["extras"], states)
        metrics = {}
        if not learner.as_printed:
            answers.append(batch)
            del answers[: -_RECENT_ANSWERS // size]
            metrics = learner.update_policy(batch)
            for _ in range(int(X("RP",0))):
                learner.update_policy(answers[int(torch.randint(len(answers), ()))])
        return metrics | learner.update_generator(batch, changes)

    return _average(update() for _ in range(updates))


def _sample_states(
    replay: Replay, latest: Rollout, size: int, recurrent: bool
) -> tuple[Batch, list[object] | None]:
    """Half from where the attack now leads, half from all that was seen before.

    A recurrent victim's state is only known for the latest rollout, so all come from there.
    """
    keys = ("clean", "extras")
    rows = torch.randint(len(latest.victim_states), (size if recurrent else (size + 1) // 2,))
    batch = {key: latest.rows[key][rows] for key in keys}
    if len(rows) == size:
        return batch, [latest.victim_states[row] for row in rows]
    older = replay.sample(size - len(rows), *keys)
    return {key: torch.cat([batch[key], older[key]]) for key in keys}, None


def _move(batch: Batch, learner: Learner) -> Batch:
    return {key: value.to(learner.reward_scale.device) for key, value in batch.items()}


def _average(rows: Iterable[Metrics]) -> Metrics:
    columns = defaultdict(list)
    for row in rows:
        for key, value in row.items():
            columns[key].append(value)
    return {key: mean(values) for key, values in columns.items()}
