"""The training of OPTIMAL and PA-AD: each round acts at random, and learns from it."""

import torch
from tensordict import TensorDict
from torch import Tensor

from adversarial_gym.adversaries.collection import Rollout
from adversarial_gym.adversaries.ppo.learner import AdversaryLearner
from adversarial_gym.adversaries.ppo.methods import Method
from adversarial_gym.adversaries.training import AttackTrainer, TrainingRun
from adversarial_gym.attacks.attack import Attack
from adversarial_gym.attacks.context import AttackContext
from adversarial_gym.learning.loop import Metrics
from adversarial_gym.learning.replay import Batch
from adversarial_gym.threats.linf import Linf

ENV_STEPS = 20_000
ROUNDS = 8
JUDGED_SHARE = 0.2  # of the env steps
_STEPS_PER_UPDATE = 256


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
        self.actor, distribution = method.make_actor(problem)
        self.networks = self._learner = AdversaryLearner(self.actor, distribution).to(run.device)
        self._player = _Player(method, self._learner)
        self._ball = Linf(problem.layout)

    def calibrate(self, rows: Batch) -> None:
        self._learner.calibrate(self._problem.sample_images(rows), rows["reward"])

    def attack(self, clean: Tensor, extras: Tensor) -> Tensor:
        return self.deliver(self._player, self._ball, clean, extras)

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
