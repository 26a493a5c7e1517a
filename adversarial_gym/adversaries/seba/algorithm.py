"""Algorithm 1: each round collects, fits the critic (stage 1) and then the generator (stage 2)."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from adversarial_gym.adversaries.collection import Rollout
from adversarial_gym.adversaries.ray_collection import RayCollection
from adversarial_gym.adversaries.seba.config import SEBAConfig
from adversarial_gym.adversaries.seba.exploration import Explorer, adapt_probe_size, block_noise
from adversarial_gym.adversaries.seba.imagination import Imagination
from adversarial_gym.adversaries.seba.learner import Learner
from adversarial_gym.adversaries.seba.losses import response
from adversarial_gym.adversaries.training import AttackTrainer, TrainingRun
from adversarial_gym.attacks.controls import BlockPattern, block_signs
from adversarial_gym.attacks.seba import Generator
from adversarial_gym.learning.loop import Metrics, average
from adversarial_gym.learning.replay import Batch, Replay
from adversarial_gym.runtime.devices import to_device
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.seeding import derive_seed

_LARGEST_PROBE = 0.5  # of the pixel range
_ROUNDS_FOR_A_WHOLE_EPISODE = 4
_SATURATED, _WORTH_STARTING_FROM = 2.2, 0.25  # before the tanh; a share of the return
_CRITIC_KEYS = (
    *("image", "extras", "action", "reward", "discount"),
    *("next_image", "next_extras", "next_action"),
)


class SEBATrainer(AttackTrainer):
    def __init__(
        self, run: TrainingRun, config: SEBAConfig, objective: str, remote: RayCollection | None
    ) -> None:
        super().__init__(run)
        self._config, self._problem, self._remote = config, run.problem, remote
        self.networks = self._learner = Learner(run.problem, config, objective).to(run.device)
        self.actor = self._learner.generator
        # A clean and an attacked image for each step, if no two steps share a frame.
        row_bytes = 2 * run.problem.layout.space.low.nbytes
        rows = run.budget.steps.limit * (1 + config.world_model * config.horizon)
        capacity = min(rows, config.replay_gigabytes * 1e9 / row_bytes)
        self.replay = self._replay = Replay(max(1, int(capacity)), run.folder)
        self._imagination = Imagination(run, config) if config.world_model else None

    def calibrate(self, rows: Batch) -> None:
        self._learner.calibrate(rows)

    def attack(self, clean: Tensor, extras: Tensor) -> Tensor:
        return Explorer(self._learner.generator, varied=False)(self._problem, clean)

    def score(self, rollout: Rollout) -> float:
        if self._problem.target:  # the misses' sum would also fall if episodes only grew shorter
            return rollout.rows["reward"].mean().item()
        return super().score(rollout)

    def improve(self, index: int, judged: Rollout) -> Metrics:
        """One round of Algorithm 1."""
        learner, config, budget = self._learner, self._config, self.run.budget
        controls = self._start_from_a_control() if index == 0 else []
        queries = budget.share(index).queries

        # Play under the attack, and imagine more steps from those (Eqs. 8 and 9).
        explored = self._collect(index, judged)
        latest = Rollout.join([judged, *controls, *explored])
        # The judged window is attacked from round 1 on, so the ablation keeps it from the critic.
        lessons = [latest] if config.perturb_stage_one else [judged] * (index == 0) + explored
        metrics, imagined = self._imagine(latest, lessons, queries // 2)
        if lessons:
            rows = transitions(Rollout.join(lessons), config.discount, learner.as_printed)
            self._replay.extend(rows)
        self._tell_progress(index)

        # Stage 1: the generator is frozen, and the shadow critic learns (Eq. 2).
        samples = int(config.critic_samples_per_step * (len(latest.victim_states) + imagined))
        updates = samples // config.batch_size if learner.uses_critic else 0
        metrics |= fit_critic(learner, self._replay, updates)

        # Stage 2: the critic is frozen, and the generator and the discriminator learn (Eq. 3).
        return metrics | fit_generator(learner, self._replay, latest, queries - imagined)

    def save(self, **more: Any) -> None:
        if self._imagination is not None:
            more["imagination"] = self._imagination.state_dict()
        super().save(**more)

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        if self._imagination is not None and not state["finished"]:
            self._imagination.load_state_dict(state["imagination"])

    def _start_from_a_control(self) -> list[Rollout]:
        """Play the controls that are one pattern, from the unattacked window's starts.

        If the worst also harms from other starts, it becomes the pattern, and the attack to beat.
        """
        run, budget, pattern = self.run, self.run.budget, self._learner.generator.pattern
        blocks = block_signs(tuple(pattern.shape), BlockPattern.block_size, BlockPattern.pattern)
        starts = [torch.ones_like(pattern), -torch.ones_like(pattern), blocks.to(pattern)]
        spare = budget.affordable_steps() - budget.rounds * budget.window
        affordable = spare >= 2 * len(starts) * budget.window
        if self._learner.as_printed or self._problem.target or not affordable:
            return []
        played = list[Rollout]()

        def play(start: Tensor, purpose: str) -> float:
            pattern.copy_(_SATURATED * start)
            seed = derive_seed(run.seed, purpose, 0)
            played.extend(run.player.play(self.attack, budget.window, seed))
            return self.score(played[-1])

        def harms(score: float) -> bool:
            return replace(self.best, attacked_return=score).takes(_WORTH_STARTING_FROM)

        lowest, worst = min((play(start, "judging"), n) for n, start in enumerate(starts))
        if harms(lowest) and harms(again := play(starts[worst], "confirming")):
            self.best.challenge(self.actor, again, 0)
        else:
            pattern.zero_()
        return played

    def _imagine(
        self, latest: Rollout, lessons: list[Rollout], queries: int
    ) -> tuple[Metrics, int]:
        """Adds to `lessons`, and also returns the queries that it spent."""
        if self._imagination is None or not lessons:
            return {}, 0
        metrics, before = self._imagination.learn(latest), self.run.budget.queries.spent
        lessons += self._imagination.imagine(lessons[0], self._explore, queries)
        spent = self.run.budget.queries.spent - before
        return metrics | {"imagined_steps": spent}, spent

    def _tell_progress(self, index: int) -> None:
        learner, best = self._learner, self.best
        learner.progress = index / self.run.budget.rounds
        # Realism rests while the attack is weaker than it once was.
        learner.damage = best.recent_damage() if best.round == index else 0.0
        if best.does_damage and best.rounds_without_gain >= 2 and not best.takes(0.9):
            learner.retire_pattern()

    def _collect(self, index: int, judged: Rollout) -> list[Rollout]:
        # Ray's pieces are short, so some rounds play a long episode out here.
        if self._remote is None or (
            index % _ROUNDS_FOR_A_WHOLE_EPISODE == 1 and not judged.holds_an_end
        ):
            return list(self.explore(index, judged, self._explore))
        explorer = self._explorer(deepcopy(self._learner.generator).cpu())
        seed = derive_seed(self.run.seed, "exploring", index)
        return self._remote.collect(explorer, self.run.budget.share(index).steps, seed)

    def _explore(self, clean: Tensor, extras: Tensor) -> Tensor:
        return self._explorer(self._learner.generator)(self._problem, clean)

    def _explorer(self, generator: Generator) -> Explorer:
        # Only the critic needs variety.
        perturbs = self._config.perturb_stage_one
        return Explorer(generator if perturbs else None, varied=self._learner.uses_critic)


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
    """From the replay buffer."""
    size = learner.config.batch_size
    return average(
        learner.update_critic(_move(replay.sample(size, *_CRITIC_KEYS), learner))
        for _ in range(updates)
    )


def fit_generator(learner: Learner, replay: Replay, latest: Rollout, queries: int) -> Metrics:
    """Each update spends one batch of victim queries."""
    problem, copies = learner.problem, 1 if learner.as_printed else 2
    size = max(1, min(learner.config.batch_size, queries) // copies)

    def update() -> Metrics:
        batch, states = _sample_states(replay, latest, size, problem.policy.victim.recurrent)
        batch = _move(batch, learner)
        clean, extras = batch["clean"], batch["extras"]
        changes = learner.generate(batch)
        if learner.as_printed:
            actions = problem.ask(problem.deliver(clean, changes.detach()), extras, states)
            return learner.update_generator_as_printed(batch, changes, actions)
        noise = block_noise(changes)
        probes = problem.probes(batch["images"], changes.detach(), noise, learner.probe_reach)
        answers = problem.ask(probes, extras.repeat(2, 1), states and 2 * states)
        metrics = learner.update_policy(batch, probes, answers)
        largest = _LARGEST_PROBE / problem.reach
        learner.probe_size.fill_(
            adapt_probe_size(learner.probe_size.item(), response(answers), largest)
        )
        return metrics | learner.update_generator(batch, changes, noise, answers)

    return average(update() for _ in range(queries // (size * copies)))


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
    return {key: to_device(value, learner.reward_scale.device) for key, value in batch.items()}
