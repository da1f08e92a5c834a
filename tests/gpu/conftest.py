from collections import defaultdict

import pytest

from kimectl import MachineError
from kimectl.runtime.core.device import find_gpu

_FEW_CASES = 4


def pytest_addoption(parser):
    parser.addoption("--sample", action="store_true", help="run a third of many cases, and no lengthy test")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--sample", False):
        return
    cases = defaultdict(list)
    for item in items:
        if not item.get_closest_marker("lengthy"):
            cases[item.nodeid.partition("[")[0]].append(item)
    kept = {item for each in cases.values() for item in (each[::3] if len(each) > _FEW_CASES else each)}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


@pytest.fixture(scope="session", autouse=True)
def gpu():
    """With no GPU these tests fail: a skipped run must not look like a passed one."""
    try:
        return find_gpu()
    except MachineError as error:
        pytest.fail(str(error), pytrace=False)
