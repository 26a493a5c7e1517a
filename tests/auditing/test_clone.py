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
