import pytest

from kimectl.base.targets import TARGETS
from kimectl.nvrtc.limits import occupancy


@pytest.mark.parametrize(
    ("arch", "registers", "threads", "shared", "blocks", "fraction", "limit"),
    [
        ("sm_90a", 32, 256, 0, 8, 1.0, "threads"),
        ("sm_90a", 33, 256, 0, 6, 0.75, "registers"),
        ("sm_90a", 16, 1, 0, 32, 0.5, "blocks"),
        ("sm_90a", 168, 384, 0, 1, 0.1875, "registers"),
        ("sm_90a", 169, 384, 0, 0, 0, "registers"),
        ("sm_90a", 32, 128, 113 << 10, 2, 0.125, "shared memory"),
        ("sm_90a", 32, 128, (113 << 10) + 1, 1, 0.0625, "shared memory"),
        ("sm_90a", 32, 128, (227 << 10) + 1, 0, 0, "shared memory"),
        ("sm_90a", 32, 1025, 0, 0, 0, "threads"),
        ("sm_86", 32, 1024, 0, 1, 2 / 3, "threads"),
    ],
)
def test_the_scarcest_resource_sets_occupancy(arch, registers, threads, shared, blocks, fraction, limit):
    fit = occupancy(TARGETS[arch], registers, threads, shared)
    assert (fit.blocks, fit.fraction, fit.limit) == (blocks, fraction, limit)
