"""One round of Algorithm 1: collect, fit the critic, fit the generator."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

from torch import Tensor

from adversarial_gym.agents.attack_training.collection import Rollout, collect
from adversarial_gym.agents.attack_training.loop import Metrics, Trainer, Workbench
from adversarial_gym.agents.attack_training.ray_collection import RayCollection
from adversarial_gym.agents.replay import Batch, Replay
from adversarial_gym.agents.seba.config import SEBAConfig
from adversarial_gym.agents.seba.exploration import Explorer
from adversarial_gym.agents.seba.imagination import Imagination
from adversarial_gym.agents.seba.learner import Learner
from adversarial_gym.agents.seba.misses import PayForMisses
from adversarial_gym.agents.seba.stages import fit_critic, fit_generator, transitions
from adversarial_gym.attacks.generator import Generator
from adversarial_gym.core.seeding import derive_seed
from adversarial_gym.core.target import Aim, Target


class SEBATrainer(Trainer):
    def __init__(
        self,
        bench: Workbench,
        config: SEBAConfig,
        objective: str,
        target: Target | None,
        remote: RayCollection | None = None,
    ) -> None:
        self._aim = aim = Aim(target, bench.env.action_space) if target else None
        super().__init__(replace(bench, env=PayForMisses(bench.env, aim)) if aim else bench)
        self._config, self._task, self._remote = config, bench.task, remote
        self.networks = self._learner = Learner(bench.task, config, objective, aim).to(bench.device)
        self.actor, self.optimisers = self._learner.generator, self._learner.optimisers
        # A clean and an attacked image for each step, if no two steps share a frame.
        row_bytes = 2 * bench.task.layout.space.low.nbytes
        rows = bench.budget.steps.limit * (1 + config.world_model * config.horizon)
        capacity = min(rows, config.replay_gigabytes * 1e9 / row_bytes)
        self._replay = Replay(max(1, int(capacity)), bench.run)
        self._imagination = Imagination(bench, config) if config.world_model else None

    def calibrate(self, rows: Batch) -> None:
        self._learner.calibrate(rows)

    def attack(self, clean: Tensor, extras: Tensor) -> Tensor:
        return Explorer(self._learner.generator, varied=False)(self._task, clean)

    def score(self, rollout: Rollout) -> float:
        # The share of misses: their sum would also fall if episodes only grew shorter.
        return rollout.rows["reward"].mean().item() if self._aim else super().score(rollout)

    def improve(self, index: int, judged: Rollout) -> Metrics:
        bench, learner, config = self.bench, self._learner, self._config
        share = bench.budget.share(index)
        explored = self._collect(share.steps, derive_seed(bench.seed, "exploring", index))
        latest = Rollout.join([judged, *explored])
        # The judged window is attacked from round 1 on, so the ablation keeps it from the critic.
        lessons = [latest] if config.perturb_stage_one or index == 0 else explored
        metrics, imagined = {}, 0
        if self._imagination is not None and lessons:
            metrics, before = self._imagination.learn(latest), bench.budget.queries.spent
            # At least half of the round's spare queries are kept for stage 2.
            lessons += self._imagination.imagine(lessons[0], self._explore, share.queries // 2)
            metrics["imagined_steps"] = imagined = bench.budget.queries.spent - before
        if lessons:
            rows = transitions(Rollout.join(lessons), config.discount, learner.as_printed)
            self._replay.extend(rows)

        learner.progress = index / bench.budget.rounds
        learner.damage = self._champion.recent_damage()
        stalled = self._champion.does_damage and self._champion.rounds_without_gain >= 2
        if stalled and not self._champion.takes(0.9):
            learner.retire_pattern()
        samples = int(config.critic_samples_per_step * (len(latest.victim_states) + imagined))
        updates = samples // config.batch_size if learner.uses_critic else 0
        metrics |= fit_critic(learner, self._replay, updates)
        return metrics | fit_generator(learner, self._replay, latest, share.queries - imagined)

    def save(self, **more: Any) -> None:
        if self._imagination is not None:
            more["imagination"] = self._imagination.state_dict()
        super().save(replay=self._replay.chunks, **more)
        self._replay.prune_files()

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        if not state["finished"]:
            self._replay.restore(state["replay"])
            if self._imagination is not None and "imagination" in state:
                self._imagination.load_state_dict(state["imagination"])

    def _collect(self, steps: int, seed: int) -> list[Rollout]:
        if self._remote is None:
            return list(collect(self.bench.env, self._task, self._explore, steps, seed))
        explorer = self._explorer(deepcopy(self._learner.generator).cpu())
        return self._remote.collect(explorer, steps, seed)

    def _explore(self, clean: Tensor, extras: Tensor) -> Tensor:
        return self._explorer(self._learner.generator)(self._task, clean)

    def _explorer(self, generator: Generator) -> Explorer:
        # Only the critic needs variety.
        perturbs = self._config.perturb_stage_one
        return Explorer(generator if perturbs else None, varied=self._learner.uses_critic)
