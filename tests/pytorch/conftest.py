import pytest

from tests.support import DEVICE


@pytest.fixture
def fast(request):
    """The kernels on a GPU. Elsewhere the reference, since these tests are about what surrounds them."""
    if DEVICE == "cpu":
        request.getfixturevalue("reference")
