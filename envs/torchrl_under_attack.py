"""Train a DQN in a torchrl loop to act under attack as it does clean, and log its robustness."""

import tempfile
from typing import Any

import torch
import torch.nn.functional as F
from signpost import Signpost
from tensordict.nn import TensorDictSequential
from torch import Tensor, nn
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import GymWrapper
from torchrl.modules import EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate
from torchrl.record import CSVLogger

import adversarial_gym as ag

EPSILON = 8 / 255
RISES_UNTIL = 0.5  # a share of the training
TEMPERATURE = 0.2  # about a fifth of the usual gap between Q-values


class QNetwork(nn.Linear):
    def __init__(self) -> None:
        super().__init__(3 * 16 * 16, 2)

    def forward(self, pixels: Tensor) -> Tensor:
        return super().forward((pixels.flatten(-3).float() - 102) / 100)


def log_robustness(actor: Any, logger: Any, step: int) -> float:
    """It leaves the actor, the training's env and the random generators as they were."""
    options = {"episodes": 4, "seed": 1_000, "workers": 0}
    returns = {
        "clean": ag.evaluate(Signpost, actor, **options),
        "pgd": ag.evaluate(Signpost, actor, "pgd", epsilon=EPSILON, queries=4, **options),
        "dim": ag.evaluate(
            lambda: ag.NaturalShiftWrapper(Signpost(), exposure=0.7), actor, **options
        ),
    }
    for name, result in returns.items():
        logger.log_scalar(f"robustness/{name}", result.mean, step)
    return sum(result.mean for result in returns.values()) / len(returns)


def train(consistency: float, logger: Any = None, steps: int = 600) -> QValueActor:
    """With a logger, the most robust checkpoint is saved in its folder."""
    torch.manual_seed(0)
    env, network = GymWrapper(Signpost()), QNetwork()
    env.set_seed(0)
    actor = QValueActor(network, in_keys=["observation"], spec=env.action_spec)
    explorer = TensorDictSequential(actor, EGreedyModule(env.action_spec, 0.5, 0.5))
    loss = DQNLoss(actor, action_space=env.action_spec)
    loss.make_value_estimator(gamma=0.1)
    target, optimiser = SoftUpdate(loss, tau=0.1), torch.optim.Adam(loss.parameters(), 3e-3)
    replay = ReplayBuffer(storage=LazyTensorStorage(steps), batch_size=32)
    spaces = Signpost.observation_space, Signpost.action_space
    perturb = ag.Perturber(*spaces, "pgd", victim=actor, epsilon=0, queries=3)
    perturb.seed(0)

    sizes, scores = {"frames_per_batch": 100, "total_frames": steps}, []
    collector = Collector(env, explorer, auto_register_policy_transforms=False, **sizes)
    for batch in collector:
        replay.extend(batch)
        perturb.epsilon = EPSILON * min(1, len(replay) / steps / RISES_UNTIL)
        for _ in range(15):
            total = loss(sample := replay.sample())["loss"]
            if consistency:
                clean = sample["observation"]
                wanted = (network(clean).detach() / TEMPERATURE).softmax(1)
                total += consistency * F.cross_entropy(
                    network(perturb(clean)) / TEMPERATURE, wanted
                )
            optimiser.zero_grad()
            total.backward()
            optimiser.step()
            target.step()
        if logger is not None and len(replay) % (steps // 2) == 0:
            scores.append(log_robustness(actor, logger, len(replay)))
            if scores[-1] == max(scores):
                torch.save(actor.state_dict(), f"{logger.log_dir}/most_robust.pt")
    collector.shutdown()
    return actor


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as logs:
        for name, consistency in (("plain", 0), ("robust", 0.1)):
            actor = train(consistency, CSVLogger(name, logs))
            for attack in (None, "apgd"):
                result = ag.evaluate(Signpost, actor, attack, episodes=3)
                print(f"{name}, {attack or 'clean'}: {result.mean:.1f}")
