"""The clone stands in for gradients that are absent or dead."""

from functools import partial

import pytest
import torch
from toys import Bands, band_policy, band_victim

import adversarial_gym as ag


@pytest.mark.parametrize("agent", [band_policy, band_victim(torch.round)], ids=["actions", "dead"])
def test_an_audit_without_gradients_trains_one_clone(agent):
    options = {"epsilons": [8 / 255, 12 / 255], "env_steps": 200, "episodes": 2, "workers": 0}
    found = ag.audit(partial(Bands, length=4), agent, progress=False, **options).findings
    rows = [row for row in found["rows"] if row["label"] == "clone"]
    assert {row["training"]["epsilon"] for row in rows} == {8 / 255}
    assert all(row["mean"] < 2 and row["queries_per_step"] == 0 for row in rows)
    assert found["black_box"]["breaks_at"] == 8 / 255
    assert found["failures"] == []


class Flatten(ag.Attack):
    def propose(self, images, context):
        return torch.full_like(images, 123 / 255)


def dazzled(observation):
    """A control breaks it at 12/255."""
    return (band_policy(observation) + int(observation.mean() > 130)) % 4


@pytest.mark.parametrize(("budget", "grows"), [(0.017, True), (0.03, False)])
def test_the_budget_grows_only_for_a_milder_break_that_it_could_not_confirm(budget, grows):
    options = {"epsilons": [4 / 255, 12 / 255], "attacks": [Flatten()], "episodes": 2, "workers": 0}
    found = ag.audit(partial(Bands, length=4), dazzled, budget=budget, **options).findings
    assert found["black_box"]["breaks_at"] == 4 / 255
    assert (found["work"]["budget"]["env_steps"] > 2 * budget * 50_000) == grows
