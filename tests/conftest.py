import os

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    # Triton reads this when a kernel is defined.
    os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    # Workers fill the cores already, and OpenMP's threads spin while they wait.
    torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
