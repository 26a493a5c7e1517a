"""Eqs. 8 and 9: a world model, learnt from SEBA's own real steps, that imagines more of them."""

from typing import Any

import torch
from torch import Tensor

from adversarial_gym.adversaries.collection import Perturb, Rollout
from adversarial_gym.adversaries.seba.config import SEBAConfig
from adversarial_gym.adversaries.training import TrainingRun
from adversarial_gym.learning.loop import Metrics, load_training_state, training_state
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.victims.chunks import Cadence
from adversarial_gym.world_model.config import WorldModelConfig
from adversarial_gym.world_model.experience import Experience, frame_channels, from_bytes, to_bytes
from adversarial_gym.world_model.learner import WorldModelLearner
from adversarial_gym.world_model.model import Dream, WorldModel
from adversarial_gym.world_model.train import image_spaces

_STARTS_AT_ONCE = 64


class Imagination:
    def __init__(self, run: TrainingRun, config: SEBAConfig) -> None:
        if run.problem.policy.victim.recurrent or run.problem.cadence != Cadence():
            raise UsageError(
                "Imagined steps need a victim without memory or chunks. Set world_model=False."
            )
        self._run, self._config = run, config
        self._spaces = image_spaces(run.player.envs, run.problem.layout.axes)
        self._size = WorldModelConfig.preset(config.world_model_preset)
        self._parts: list[Experience] = []

    def learn(self, real: Rollout) -> Metrics:
        """Add a round's real steps, and spend a round's share of the model's updates."""
        index, rounds = len(self._parts), self._run.budget.rounds
        channels = self._parts[0].frames.shape[1] if index else frame_channels(real.rows)
        self._add(Experience.of(real.rows, self._spaces.layout, channels))
        self._run.folder.save(f"play/{index}", vars(self._parts[-1]))
        experience, progress = Experience.join(self._parts), (index / rounds, (index + 1) / rounds)
        updates = max(1, self._config.world_model_updates // rounds)
        metrics = self._learner.fit_tokenizer(experience, updates, progress)
        return metrics | self._learner.fit_dynamics(experience, updates, progress)

    def imagine(self, real: Rollout, perturb: Perturb, queries: int) -> list[Rollout]:
        """`horizon` steps from as many real ones as `queries` pay for. Each step costs one."""
        starts = torch.randperm(len(real.victim_states))[: queries // self._config.horizon]
        groups = starts.split(_STARTS_AT_ONCE) if len(starts) else ()
        return [self._roll_out(real, group, perturb) for group in groups]

    def state_dict(self) -> dict[str, Any]:
        """The model and its optimisers. Its real steps are saved as they come."""
        return {"parts": len(self._parts), **(training_state(self._learner) if self._parts else {})}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Also reads the real steps back from the run folder."""
        for index in range(state["parts"]):
            self._add(Experience(**self._run.folder.load(f"play/{index}")))
        if self._parts:
            load_training_state(self._learner, state)

    def _add(self, part: Experience) -> None:
        if not self._parts:  # only real steps show whether the env stacks frames
            model = WorldModel(self._spaces, part.frames.shape[1], self._size)
            self._learner = WorldModelLearner(model.to(self._run.device))
        self._parts.append(part)

    @torch.no_grad()
    def _roll_out(self, real: Rollout, starts: Tensor, perturb: Perturb) -> Rollout:
        problem, layout = self._run.problem, self._spaces.layout
        now = {key: real.rows[key][starts] for key in ("clean", "attacked", "extras", "action")}
        dream, steps = Dream(self._learner.model, to_bytes(now["clean"], layout)), []
        for _ in range(self._config.horizon):
            rewards, ends = dream.step(now["action"])
            steps.append({**now, "reward": rewards, "terminated": ends, "done": ends})
            now["clean"] = from_bytes(dream.images, layout)
            now["attacked"] = perturb(now["clean"], now["extras"])
            now["action"] = problem.ask(now["attacked"], now["extras"])
        # The last observation is only the target of the one before it, so it is marked as cut off.
        cut = torch.ones_like(ends)
        steps.append({**now, "reward": torch.zeros_like(rewards), "terminated": ~cut, "done": cut})
        rows = {key: torch.stack([step[key] for step in steps], 1) for key in steps[0]}
        alive = rows["done"].cumsum(1) == rows["done"]
        return Rollout({key: each[alive] for key, each in rows.items()}, [None] * int(alive.sum()))
