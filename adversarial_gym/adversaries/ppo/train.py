"""`train_adversary`: each round acts at random around the policy, and learns from it."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import torch
from tensordict import TensorDict
from torch import Tensor

from adversarial_gym.adversaries.collection import Rollout
from adversarial_gym.adversaries.ppo.learner import AdversaryLearner
from adversarial_gym.adversaries.ppo.methods import METHODS, Method
from adversarial_gym.adversaries.training import USUAL, AttackTrainer, TrainingRun, train_attack
from adversarial_gym.attacks.attack import Attack
from adversarial_gym.attacks.context import AttackContext
from adversarial_gym.attacks.trained import TrainedAttack
from adversarial_gym.learning.budget import Budget
from adversarial_gym.learning.loop import Metrics, RunOptions, settle
from adversarial_gym.learning.replay import Batch
from adversarial_gym.playing.attacker import Attacker
from adversarial_gym.playing.conditions import Condition
from adversarial_gym.playing.entrance import open_engine
from adversarial_gym.playing.outcomes import Episode, Metric
from adversarial_gym.runtime.arguments import require_choice
from adversarial_gym.runtime.stored_files import PathLike
from adversarial_gym.spaces.history import History
from adversarial_gym.spaces.image_search import ImageKey, PixelRange
from adversarial_gym.threats.linf import Linf

_ROUNDS, _JUDGED_SHARE = 8, 0.2
_STEPS_PER_UPDATE = 256


def train_adversary(
    name: str,
    make_env: Callable[[], gym.Env],
    policy: Any,
    *,
    epsilon: float | None = None,
    env_steps: int | None = None,
    seed: int | None = None,
    run_dir: PathLike | None = None,
    count_lost_work: bool = True,
    metric: str | Callable[[Episode], float] | None = None,
    layout: str | None = None,
    key: ImageKey = None,
    pixel_range: PixelRange = None,
    threat: str | None = None,
    device: str | None = None,
    progress: bool = True,
) -> TrainedAttack:
    """Train `"optimal"`, or `"pa-ad"`, which needs gradients. Arguments are as in `train_seba`."""
    require_choice(METHODS, name=name)
    method = METHODS[name]
    stated = {"epsilon": epsilon, "env_steps": env_steps, "seed": seed, "threat": threat}
    chosen: Any = USUAL | {"env_steps": 20_000} | settle(run_dir, method.product.kind, **stated)
    placement: Any = {"layout": layout, "key": key, "pixel_range": pixel_range}
    steps, queries = chosen["env_steps"], method.queries_per_step
    budget = Budget(steps, None, _ROUNDS, _JUDGED_SHARE, queries, count_lost_work)
    with open_engine(make_env, policy, device=device, may_step=False, **placement) as engine:
        return train_attack(
            method.product,
            lambda run: AdversaryTrainer(run, method),
            engine,
            chosen["threat"],
            budget,
            RunOptions(chosen["seed"], run_dir, progress),
            chosen["epsilon"],
            {},
            method.product.needs,
            metric=Metric.of(metric or chosen.get("metric")),
        )


class _Player(Attack):
    """The adversary in training. While `choices` is a list, it samples and notes them there."""

    def __init__(self, method: Method, learner: AdversaryLearner) -> None:
        self._method, self._learner = method, learner
        self.needs = method.product.needs  # type: ignore[misc]
        self.choices: list[dict[str, Tensor]] | None = None

    def propose(self, images: Tensor, context: AttackContext) -> Tensor:
        with torch.no_grad():
            choice = self._learner.actor(images)
            if self.choices is not None:
                distribution = self._learner.distribution(choice)
                choice = distribution.sample()
                noted = {"action": choice, "action_log_prob": distribution.log_prob(choice)}
                self.choices.append({"image": images, **noted})
        return self._method.apply(images, choice, context)


class AdversaryTrainer(AttackTrainer):
    def __init__(self, run: TrainingRun, method: Method) -> None:
        super().__init__(run)
        problem = self._problem = run.problem
        self.actor = method.make_actor(problem)
        self.networks = self._learner = AdversaryLearner(
            self.actor, method.distribution(problem), method.learning_rate
        ).to(run.device)
        self._player = _Player(method, self._learner)
        self._attacker = Attacker(problem.policy, problem.codec.space, run.device)
        self._condition = Condition(Linf(problem.layout), problem.epsilon, self._player)

    def calibrate(self, rows: Batch) -> None:
        self._learner.calibrate(self._problem.sample_images(rows), rows["reward"])

    def attack(self, clean: Tensor, extras: Tensor) -> Tensor:
        problem = self._problem
        batch = problem.observations(clean, extras)
        rows = [History(None, x.step, x.state, frames=x.frames) for x in problem.histories]
        delivery = self._attacker.deliver(batch, [self._condition] * len(rows), rows)
        return problem.layout.read(delivery.batch, batched=True).to(clean.device)

    def improve(self, index: int, judged: Rollout) -> Metrics:
        run, metrics = self.run, {}
        choices: list[Batch] = []
        self._player.choices = choices
        for rollout in self.explore(index, judged, self.attack, _STEPS_PER_UPDATE):
            order = rollout.rows["order"]
            batch = {key: torch.cat([each[key] for each in choices])[order] for key in choices[0]}
            batch |= {key: rollout.rows[key] for key in ("reward", "terminated", "done")}
            metrics = self._learner.update(TensorDict(batch, [len(order)], device=run.device))
            choices.clear()
        self._player.choices = None
        return metrics
