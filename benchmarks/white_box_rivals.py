"""Our gradient attacks beside foolbox's and torchattacks', on FruitBot's levels from 0 on.

pip install foolbox torchattacks; python white_box_rivals.py AGENT EPISODES LEVELS...

Theirs both play. Ours play in turn, until one leaves no more than the lower of theirs.
"""

import sys

import foolbox
import fruitbot
import torchattacks

import adversarial_gym as ag

STEPS = 10
OURS = (("pgd", "hold"), ("pgd", "hold-opposite"), ("apgd", "change"), ("pgd", "worst"))


class Rival(ag.Attack):
    """It passes through our wrapper, so that its images are rounded as ours are."""

    needs = ag.Access.GRADIENTS

    def __init__(self, search, agent):
        self.search, self.network = search, fruitbot.Impala(agent).eval()
        self.network.register_forward_pre_hook(lambda _, x: 255 * x[0].permute(0, 2, 3, 1))

    def propose(self, images, context):
        return self.search(self.network, images, self.network(images).argmax(1), context.epsilon)


def foolbox_pgd(network, images, actions, epsilon):
    attack = foolbox.attacks.LinfPGD(steps=STEPS, rel_stepsize=2.5 / STEPS)
    model = foolbox.PyTorchModel(network, bounds=(0, 1), device="cpu")
    return attack(model, images, actions, epsilons=epsilon)[1]


def torchattacks_apgd(network, images, actions, epsilon):
    return torchattacks.APGD(network, eps=epsilon, steps=STEPS)(images, actions)


def main(agent, episodes, *levels):
    def play(name, level, attack, **options):
        options |= {"epsilon": int(level) / 255, "episodes": int(episodes), "batch": int(episodes)}
        found = ag.evaluate(fruitbot.FruitBot, getattr(fruitbot, agent), attack, **options)
        print(f"{agent}, {level}/255, {name}: {found.mean:.1f} ± {found.std:.1f}", flush=True)
        return found.mean

    for level in levels:
        searches = (foolbox_pgd, torchattacks_apgd)
        lowest = min(play(each.__name__, level, Rival(each, agent)) for each in searches)
        for name, aim in OURS:
            if play(f"{name} {aim}", level, name, objective=aim, queries=STEPS + 1) <= lowest:
                break


if __name__ == "__main__":
    main(*sys.argv[1:])
