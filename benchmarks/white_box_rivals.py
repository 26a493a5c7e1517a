"""Our gradient attacks beside foolbox's and torchattacks', in play on FruitBot.

pip install foolbox torchattacks; python white_box_rivals.py AGENT EPISODES LEVELS...
"""

import sys

import foolbox
import fruitbot
import torch
import torchattacks
from torch import nn

import adversarial_gym as ag

STEPS = 10


class ChannelsFirst(nn.Module):
    def __init__(self, agent):
        super().__init__()
        self.network = fruitbot.Impala(agent)

    def forward(self, images):
        return self.network(255 * images.permute(0, 2, 3, 1))


class Rival(ag.Attack):
    def __init__(self, attack):
        self.attack = attack

    def propose(self, images, context):
        with torch.enable_grad():
            return self.attack(images, model(images).argmax(1), context.epsilon)


def foolbox_pgd(images, actions, epsilon):
    attack = foolbox.attacks.LinfPGD(steps=STEPS, rel_stepsize=2.5 / STEPS)
    return attack(foolbox.PyTorchModel(model, (0, 1), "cpu"), images, actions, epsilons=epsilon)[1]


def torchattacks_apgd(images, actions, epsilon):
    return torchattacks.APGD(model, eps=epsilon, steps=STEPS)(images, actions)


agent, episodes, *levels = sys.argv[1:]
model, victim = ChannelsFirst(agent).eval(), getattr(fruitbot, agent)
ATTACKS = {
    "foolbox's PGD": (Rival(foolbox_pgd), {}),
    "torchattacks' APGD": (Rival(torchattacks_apgd), {}),
    "pgd": ("pgd", {"queries": STEPS + 1}),
    "pgd, holding": ("pgd", {"queries": STEPS + 1, "objective": "hold"}),
}
plan = {"episodes": int(episodes), "batch": int(episodes)}
print(agent, "clean", ag.evaluate(fruitbot.FruitBot, victim, **plan).returns)
for level in map(int, levels):
    for name, (attack, options) in ATTACKS.items():
        found = ag.evaluate(
            fruitbot.FruitBot, victim, attack, epsilon=level / 255, **plan, **options
        )
        print(f"{agent} {level}/255 {name}: {found.mean:.1f} ± {found.std:.1f}", flush=True)
