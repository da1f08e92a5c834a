"""Every architecture that NVRTC compiles for. Plans are built for only some of them."""

from dataclasses import replace

from kimectl.base.targets import TARGETS, Target, parse_target

_PLAIN = (
    *(target for target in TARGETS.values() if target.name[-1].isdigit()),
    Target("sm_75", (7, 5), 64 << 10, 64 << 10, 1024, 16, 72),
    Target("sm_87", (8, 7), 163 << 10, 164 << 10, 1536, 16, 16),
    Target("sm_88", (8, 8), 99 << 10, 100 << 10, 1536, 16, 12),
    Target("sm_103", (10, 3), 227 << 10, 228 << 10, 2048, 32, 148),
    Target("sm_110", (11, 0), 227 << 10, 228 << 10, 1536, 24, 20),
    Target("sm_121", (12, 1), 99 << 10, 100 << 10, 1536, 24, 48),
)
# `a` adds the features of one GPU, and `f` those of its family.
_SUFFIXES = {"": (0, 0), "a": (9, 0), "f": (10, 0)}

ARCHITECTURES = {
    target.name + suffix: replace(target, name=target.name + suffix)
    for target in sorted(_PLAIN, key=lambda target: target.capability)
    for suffix, oldest in _SUFFIXES.items()
    if target.capability >= oldest
}


def parse_architecture(name: str) -> Target:
    return parse_target(name, ARCHITECTURES)
