"""Train a DQN in a torchrl loop while an attack perturbs all that it sees."""

import torch
from own_env import FindTheLight
from tensordict.nn import TensorDictSequential
from torch import Tensor, nn
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import GymWrapper, TransformedEnv
from torchrl.modules import EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate

import adversarial_gym as ag

STEPS = 1_500


class QNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(16 * 16 * 3, 2)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.linear((pixels.flatten(-3).float() - 65) / 100)


if __name__ == "__main__":
    torch.manual_seed(0)
    env = TransformedEnv(GymWrapper(FindTheLight()), ag.AdversarialTransform("sign-noise"))
    env.set_seed(0)
    actor = QValueActor(QNetwork(), in_keys=["pixels"], spec=env.action_spec)
    explorer = TensorDictSequential(actor, EGreedyModule(env.action_spec, 0.5, 0.5))
    loss = DQNLoss(actor, action_space=env.action_spec)
    loss.make_value_estimator(gamma=0.1)
    target, optimiser = SoftUpdate(loss, tau=0.1), torch.optim.Adam(loss.parameters(), 3e-3)
    replay = ReplayBuffer(storage=LazyTensorStorage(STEPS), batch_size=64)

    collector = Collector(
        env,
        explorer,
        frames_per_batch=100,
        total_frames=STEPS,
        auto_register_policy_transforms=False,
    )
    for batch in collector:
        replay.extend(batch)
        for _ in range(10):
            optimiser.zero_grad()
            loss(replay.sample())["loss"].backward()
            optimiser.step()
            target.step()
    collector.shutdown()

    # Training under one attack is no defence against a stronger one.
    for attack in (None, "sign-noise", "pgd"):
        print(
            f"{attack or 'clean'}: {ag.evaluate(FindTheLight, actor, attack, episodes=3).mean:.1f}"
        )
