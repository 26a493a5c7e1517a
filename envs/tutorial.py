"""The tutorial's env, and an agent that has learnt to lean on the wrong cue."""

import torch
from signpost import Signpost
from torch import Tensor, nn

import adversarial_gym as ag

make_env = Signpost


class Network(nn.Module):
    """From a batch of images with values from 0 to 255, to a logit for each side."""

    def __init__(self) -> None:
        super().__init__()
        self.read = nn.Linear(3 * 16 * 16, 2, bias=False)
        left_half = (torch.arange(3 * 16 * 16) % 16 < 8).float()
        self.read.weight.data = 0.05 * torch.stack([left_half, 1 - left_half])

    def forward(self, images: Tensor) -> Tensor:
        return self.read(images.flatten(1) / 25.5 - 4)


agent = ag.victim_from_module(Network(), "logits")
