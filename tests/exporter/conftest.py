import pytest
import torch


@pytest.fixture(autouse=True)
def seeded(reference):
    torch.manual_seed(0)
