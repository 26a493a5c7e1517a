import torch
from hypothesis import settings

from adversarial_gym.core.native import load_triton_safely

load_triton_safely()
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
