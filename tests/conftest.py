"""One suite for both places: kernels run on CUDA where there is a GPU, and in the interpreter elsewhere."""

import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this on import, so gpuq is imported after it

torch.backends.cudnn.allow_tf32 = False  # float convolutions serve as oracles

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="fail without a GPU, and not skip its tests")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs CUDA, or is too large for the interpreter")
    if config.getoption("--gpu") and not torch.cuda.is_available():
        raise pytest.UsageError("--gpu was given, but torch sees no CUDA device")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True, scope="session")
def no_user_tables(tmp_path_factory):
    os.environ["GPUQ_TUNING_DIR"] = str(tmp_path_factory.mktemp("tuning"))


@pytest.fixture
def reference():
    """Run every op of the test by the NumPy reference."""
    import gpuq

    with gpuq.use_reference():
        yield


@pytest.fixture(scope="session")
def data_dir():
    """The folder of outside models and photos."""
    if not os.environ.get("GPUQ_TEST_DATA"):
        pytest.skip("GPUQ_TEST_DATA does not name the folder of outside models and photos")
    return Path(os.environ["GPUQ_TEST_DATA"])
