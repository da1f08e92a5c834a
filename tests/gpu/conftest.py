import pytest

from kimectl import MachineError
from kimectl.runtime.core.device import find_gpu


@pytest.fixture(scope="session", autouse=True)
def gpu():
    """With no GPU these tests fail: a skipped run must not look like a passed one."""
    try:
        return find_gpu()
    except MachineError as error:
        pytest.fail(str(error), pytrace=False)
