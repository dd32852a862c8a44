import pytest

from moefuse import backends
from moefuse.backends import gpu


@pytest.fixture
def hopper():
    try:
        backends.named("hopper")
    except ValueError as reason:
        pytest.skip(str(reason))
    return gpu.hopper
