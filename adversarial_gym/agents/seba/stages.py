"""The two alternating stages: Algorithms 2 and 3."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import mean

import torch

from adversarial_gym.agents.attack_training.collection import Rollout
from adversarial_gym.agents.attack_training.loop import Metrics
from adversarial_gym.agents.replay import Batch, Replay
from adversarial_gym.agents.seba.exploration import adapt_probe_size, block_noise
from adversarial_gym.agents.seba.learner import Learner
from adversarial_gym.core.errors import UsageError

_LARGEST_PROBE = 0.5  # of the pixel range
_CRITIC_KEYS = (
    *("image", "extras", "action", "reward", "discount"),
    *("next_image", "next_extras", "next_action"),
)


def transitions(rollout: Rollout, discount: float, attacked: bool) -> Batch:
    """Replay rows, whose `image` is what the critic sees. A step that is cut off has no target."""
    rows = rollout.rows
    kept = (rows["terminated"] | ~rows["done"]).nonzero()[:, 0]
    if len(kept) == 0:
        raise UsageError(
            "Every episode was truncated after one step, which leaves nothing to learn."
        )
    after = (kept + 1).clamp(max=len(rows["done"]) - 1)
    images = rows["attacked" if attacked else "clean"]
    return {
        **{key: rows[key][kept] for key in ("clean", "extras", "action", "reward")},
        "image": images[kept],
        "next_image": images[after],
        "next_extras": rows["extras"][after],
        "next_action": rows["action"][after],
        "discount": discount * ~rows["terminated"][kept],
    }


def fit_critic(learner: Learner, replay: Replay, updates: int) -> Metrics:
    """Stage 1: the generator is frozen."""
    size = learner.config.batch_size
    return _average(
        learner.update_critic(_move(replay.sample(size, *_CRITIC_KEYS), learner))
        for _ in range(updates)
    )


def fit_generator(learner: Learner, replay: Replay, latest: Rollout, queries: int) -> Metrics:
    """Stage 2: the critic is frozen. Each update spends one batch of victim queries."""
    task, copies = learner.task, 1 if learner.as_printed else 2
    size = max(1, min(learner.config.batch_size, queries) // copies)

    def update() -> Metrics:
        batch, states = _sample_states(replay, latest, size, task.probe.victim.recurrent)
        batch = _move(batch, learner)
        clean, extras = batch["clean"], batch["extras"]
        changes = learner.generate(batch)
        if learner.as_printed:
            actions = task.ask(task.deliver(clean, changes.detach()), extras, states)
            return learner.update_generator_as_printed(batch, changes, actions)
        noise = block_noise(changes)
        probes = task.probes(clean, changes.detach(), noise, learner.probe_reach)
        answers = task.ask(probes.flatten(0, 1), extras.repeat(2, 1), states and 2 * states)
        metrics = learner.update_policy(batch, probes, answers)
        response = torch.sub(*answers.chunk(2))
        largest = _LARGEST_PROBE / task.box.reach
        learner.probe_size.fill_(adapt_probe_size(learner.probe_size.item(), response, largest))
        return metrics | learner.update_generator(batch, changes, noise, answers)

    return _average(update() for _ in range(queries // (size * copies)))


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
