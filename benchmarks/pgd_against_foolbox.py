"""Our PGD, through the wrapper, beside foolbox's: one network, the same frames and steps.

pip install foolbox; python benchmarks/pgd_against_foolbox.py pong
"""

import sys
import time

import foolbox
import numpy as np
import torch
from frames import Slideshow, load, sample
from third_party import DuelingDQN

import adversarial_gym as ag

STEPS = 20


def main(game: str) -> None:
    victim = load(game)
    frames = sample(game, victim, count=200, every=5)
    clean = victim.batched_policy(frames)
    model = foolbox.PyTorchModel(DuelingDQN(game).eval(), bounds=(0, 1), device="cpu")
    torch.manual_seed(0)

    def theirs(frame: np.ndarray, epsilon: float) -> np.ndarray:
        image = torch.tensor(frame)[None] / 255
        attack = foolbox.attacks.LinfPGD(steps=STEPS, rel_stepsize=2.5 / STEPS)
        _, result, _ = attack(model, image, model(image).argmax(1), epsilons=epsilon)
        return (result[0] * 255).round().byte().numpy()

    for epsilon in (1 / 255, 2 / 255, 8 / 255):
        slides = Slideshow(game, np.roll(frames, 1, 0))
        arguments = {"victim": victim, "epsilon": epsilon, "queries": STEPS + 1}
        env = ag.AdversarialObservationWrapper(slides, "pgd", **arguments)
        env.reset(seed=0)
        seconds, changed = np.zeros(2), np.zeros(2, int)
        for frame, action in zip(frames, clean, strict=True):  # interleaved, to share any load
            for side in range(2):
                start = time.perf_counter()
                seen = theirs(frame, epsilon) if side else env.step(None)[0]
                seconds[side] += time.perf_counter() - start
                changed[side] += victim(seen) != action
        for side, name in enumerate(("ours", f"foolbox {foolbox.__version__}")):
            each = 1000 * seconds[side] / len(frames)
            print(
                f"{epsilon * 255:.0f}/255 {name}: {changed[side]} of {len(frames)}, {each:.1f} ms"
            )


if __name__ == "__main__":
    main(sys.argv[1])
