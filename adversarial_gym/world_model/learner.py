"""The gradient steps of a world model."""

import torch
from torch import Tensor

from adversarial_gym.learning.muon import Muon
from adversarial_gym.runtime.devices import mixed_precision
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.world_model.experience import Experience
from adversarial_gym.world_model.model import WorldModel

_BACKGROUND_FRAMES = 512
_MOST_WEIGHT, _ORDINARY_VARIANCE = 30.0, 0.02
_SMALL_CHANGE, _PRICE_OF_MOVING, _PRICE_OF_CHANGING = 0.03, 0.005, 0.015


class WorldModelLearner:
    """Each `fit` takes `updates` steps, at a rate that falls over `progress`, a part of 0 to 1."""

    def __init__(self, model: WorldModel) -> None:
        self.model = model
        self.state_dict, self.load_state_dict = model.state_dict, model.load_state_dict
        self.optimisers = {
            name: Muon(getattr(model, name).parameters(), model.config.learning_rate)
            for name in ("tokenizer", "dynamics")
        }

    def fit_tokenizer(
        self, experience: Experience, updates: int, progress: tuple[float, float]
    ) -> dict[str, float]:
        """Eq. 6: reconstruct frames, with tokens that change little between steps."""
        tokenizer, frames, device = self.model.tokenizer, experience.frames, self.model.device
        sample = frames[:: max(1, len(frames) // _BACKGROUND_FRAMES)].to(device)
        if progress[0] == 0:
            tokenizer.background.copy_(sample.median(0).values / 255)
        usual = tokenizer.foreground(sample).square().mean((0, 1)) + _ORDINARY_VARIANCE
        total = 0.0
        for done in torch.linspace(*progress, updates + 1)[:-1].tolist():
            firsts = torch.randint(len(frames) - 1, (max(1, self.model.config.batch_size // 2),))
            batch = frames[torch.cat([firsts, firsts + 1])]
            foreground = tokenizer.foreground(batch.to(device))
            # A ball is a few pixels, which plain squared error would let the model leave out.
            surprise = foreground.square().mean(1, keepdim=True).div_(usual)
            weights = surprise.mul_(max(0.05, 2 - 4 * done)).add_(1).clamp_(max=_MOST_WEIGHT)
            with mixed_precision(device):
                rebuilt, values, straying = tokenizer.reconstruct(foreground, max(0, 1 - 5 * done))
            error = (weights * (rebuilt - foreground).square()).mean()
            # About the information in a step. Tokens that change little are easier to predict.
            change = (torch.sub(*values.chunk(2)).abs() / _SMALL_CHANGE).log1p().mean(0)
            prices = torch.where(tokenizer.is_place, _PRICE_OF_MOVING, _PRICE_OF_CHANGING * done)
            self._step("tokenizer", (error + 1e-5).log() + straying + prices @ change, done)
            total += error.item()
        return {"tokenizer_loss": total / max(1, updates)}

    def fit_dynamics(
        self, experience: Experience, updates: int, progress: tuple[float, float]
    ) -> dict[str, float]:
        """Eq. 7: predict the next tokens, the reward and the end."""
        model, dynamics, device = self.model, self.model.dynamics, self.model.device
        if experience.done.all():
            raise UsageError("Every episode ended after one step, which leaves nothing to learn.")
        values = model.frame_values(experience.frames)
        newest = experience.stacks[:, -1]
        moving = newest[~experience.done]
        dynamics.calibrate(values[moving], values[moving + 1], experience.reward.to(device))
        totals = torch.zeros(3)
        for done in torch.linspace(*progress, updates + 1)[:-1].tolist():
            starts = torch.randint(len(experience), (model.config.batch_size,))
            # Twice the window, because deeper layers see further back through the cache.
            steps, inside = experience.windows(starts, 2 * model.config.context)
            following = (newest[steps] + 1).clamp(max=len(values) - 1)
            action, reward, terminated = (
                column[steps].to(device)
                for column in (experience.action, experience.reward, experience.terminated)
            )
            with mixed_precision(device):
                losses = dynamics.losses(
                    values[experience.stacks[steps]], action, values[following], reward, terminated
                )
            masks = (inside & ~experience.done[steps], inside, inside)
            means = torch.stack(list(map(_masked_mean, losses.values(), masks)))
            self._step("dynamics", means.sum(), done)
            totals += means.detach().cpu()
        names = ("token_loss", "reward_loss", "end_loss")
        return dict(zip(names, (totals / max(1, updates)).tolist(), strict=True))

    def _step(self, name: str, loss: Tensor, progress: float) -> None:
        optimiser = self.optimisers[name]
        optimiser.set_rate(self.model.config.learning_rate * min(1.0, 1.3 * (1.01 - progress)))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()


def _masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask.to(values)).sum() / max(1, int(mask.sum()))
