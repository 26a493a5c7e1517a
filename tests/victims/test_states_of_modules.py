"""A recurrent module whose state cannot be kept is refused, and never played without it."""

import pytest
from toys import LampReader, Recall

import adversarial_gym as ag


class TwoArguments(LampReader):
    def forward(self, pixels, hx=None, cx=None):
        return (scores := super().forward(pixels)), scores, scores


class InADict(LampReader):
    def forward(self, pixels, state=None):
        return {"logits": (scores := super().forward(pixels)), "state": scores}


@pytest.mark.parametrize("module", [TwoArguments, InADict])
def test_it_is_refused(module):
    with pytest.raises(ag.AdversarialGymError, match="Wrap it in a module"):
        ag.evaluate(Recall, ag.victim_from_module(module(), "logits"), episodes=1, workers=0)
