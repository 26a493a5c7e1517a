"""One round of an RL adversary: act at random around its policy, and learn from that."""

import torch
from tensordict import TensorDict
from torch import Tensor

from adversarial_gym.agents.adversaries.learner import AdversaryLearner
from adversarial_gym.agents.adversaries.methods import Method
from adversarial_gym.agents.attack_training.collection import Rollout, collect
from adversarial_gym.agents.attack_training.loop import Metrics, Trainer, Workbench
from adversarial_gym.agents.replay import Batch
from adversarial_gym.core.attack import Attack, AttackContext
from adversarial_gym.core.attacker import Attacker
from adversarial_gym.core.seeding import derive_seed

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


class AdversaryTrainer(Trainer):
    def __init__(self, bench: Workbench, method: Method) -> None:
        super().__init__(bench)
        task = self._task = bench.task
        self.actor = method.make_actor(task)
        self.networks = self._learner = AdversaryLearner(
            self.actor, method.distribution(task), method.learning_rate
        ).to(bench.device)
        self.optimisers = {"ppo": self._learner.optimiser}
        self._player = _Player(method, self._learner)
        self._attacker = Attacker(
            self._player,
            task.layout.observation_space,
            task.codec.space,
            epsilon=task.box.epsilon,
            victim=task.probe.victim,
            layout=task.layout.axes,
            key=task.layout.path or None,
            device=bench.device,
            queries=bench.budget.queries,
        )

    def calibrate(self, rows: Batch) -> None:
        self._learner.calibrate(self._task.sample_images(rows), rows["reward"])

    def attack(self, clean: Tensor, extras: Tensor) -> Tensor:
        delivery = self._attacker.perturb(self._task.observations(clean, extras))
        return self._task.layout.to_planes(torch.from_numpy(delivery.pixels))

    def improve(self, index: int, judged: Rollout) -> Metrics:
        bench, metrics = self.bench, {}
        seed = derive_seed(bench.seed, "exploring", index)
        self._attacker.seed(seed)
        choices: list[Batch] = []
        self._player.choices = choices
        steps = bench.budget.share(index).steps
        for rollout in collect(bench.env, bench.task, self.attack, steps, seed, _STEPS_PER_UPDATE):
            batch = {key: torch.cat([choice[key] for choice in choices]) for key in choices[0]}
            batch |= {key: rollout.rows[key] for key in ("reward", "terminated", "done")}
            metrics = self._learner.update(TensorDict(batch, [len(choices)], device=bench.device))
            choices.clear()
        self._player.choices = None
        return metrics
