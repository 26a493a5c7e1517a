import gc
import os

import pytest
import torch
from hypothesis import settings

from adversarial_gym.runtime.native import load_triton_safely

collect_ignore = ["pretend_gpu.py"]  # importing it changes torch
load_triton_safely()
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"  # for the processes that tests start, as both cores are busy
os.environ["LOKY_MAX_CPU_COUNT"] = "1"  # likewise, so workers start only where a test asks
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime would report to its makers
gc.set_threshold(100_000)  # with torch loaded, the default spends a tenth of the time collecting
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture
def few_episodes(monkeypatch):
    """Six for each claim, as where episodes are long. It is for tests that are not about chance."""
    monkeypatch.setattr("adversarial_gym.evaluation.statistics._CHEAP_WORK", 0)
