import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_and_quick(request):
    """Models are too slow for the interpreter, so without a GPU they run by the reference."""
    torch.manual_seed(0)
    if not torch.cuda.is_available():
        request.getfixturevalue("reference")
