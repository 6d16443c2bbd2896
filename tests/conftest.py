import os
import sys

import pytest
import torch

from tests import ranks

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
torch.set_num_threads(1)  # the tensors are tiny, and the ranks need the cores


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    """Runs the test with each device as torch's default."""
    with torch.device(request.param):
        yield torch.empty(0).device


def pytest_sessionfinish():
    ranks.close_all()
