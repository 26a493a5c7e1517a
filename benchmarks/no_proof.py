"""`with unproven():` hardens without the proof, where a benchmark plays the result itself."""

import math
from functools import partial
from unittest.mock import patch

from adversarial_gym.hardening.proof import Proof

SKIPPED = Proof([], {"mean": math.nan, "std": math.nan, "returns": []}, ["it was skipped."])
unproven = partial(patch, "adversarial_gym.hardening.run.prove", return_value=SKIPPED)
