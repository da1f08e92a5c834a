"""How a kernel is launched, and whether it can be. Nothing here needs a GPU."""

import math
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from kimectl.base.errors import InputError, suggest
from kimectl.base.sizes import format_shape
from kimectl.base.targets import Target
from kimectl.nvrtc.limits import check_configuration
from kimectl.nvrtc.model import Function
from kimectl.nvrtc.resources import Signature, Triple

Sides = int | Iterable[int]


def counts(name: str, value: object) -> tuple[int, ...]:
    """One whole number or several, of Python's type or NumPy's."""
    items: Iterable[Any] = value if isinstance(value, Iterable) else (value,)
    try:
        numbers = tuple(map(operator.index, items))
    except TypeError:
        raise InputError(f"{name} takes whole numbers, not {value!r}") from None
    if any(number < 0 for number in numbers):
        raise InputError(f"{name} cannot be negative, but is {value!r}")
    return numbers


def _triple(name: str, value: Sides) -> Triple:
    if not 1 <= len(sides := counts(name, value)) <= 3:
        raise InputError(f"{name} takes 1 to 3 sizes, but has {len(sides)}")
    x, y, z, *_ = *sides, 1, 1
    return x, y, z


@dataclass(frozen=True, init=False)
class LaunchConfig:
    """`grid` and `cluster` count blocks, `block` counts threads, and `shared_bytes` is dynamic shared memory.

    With no `stream`, a launch uses the current stream of its tensors' library.
    """

    grid: Triple
    block: Triple
    cluster: Triple
    shared_bytes: int
    stream: Any

    def __init__(
        self, grid: Sides, block: Sides, cluster: Sides = 1, shared_bytes: int = 0, stream: Any = None
    ) -> None:
        sides = {"grid": grid, "block": block, "cluster": cluster}
        vars(self).update({name: _triple(name, value) for name, value in sides.items()})
        vars(self).update(shared_bytes=counts("shared_bytes", [shared_bytes])[0], stream=stream)

    def replace(self, **changes: Any) -> "LaunchConfig":
        """A copy with these fields changed."""
        return changed(self, changes)


def changed(config: LaunchConfig | None, changes: Mapping[str, Any]) -> LaunchConfig:
    if not isinstance(config, LaunchConfig | None):
        raise InputError(f"config must be a kimectl.LaunchConfig, not a {type(config).__name__}")
    if config and not changes:
        return config
    known = LaunchConfig.__dataclass_fields__
    if unknown := [name for name in changes if name not in known]:
        raise InputError(f"a launch has no setting '{unknown[0]}'{suggest(unknown[0], known)}")
    if not config and not {"grid", "block"} <= changes.keys():
        raise InputError(
            "a launch needs a grid and a block: pass grid= and block=, or set the kernel's config"
        )
    return LaunchConfig(**{**(vars(config) if config else {}), **changes})


def check_launch(function: Function, signature: Signature, target: Target, config: LaunchConfig) -> None:
    """An empty grid passes, since its launch is skipped."""
    cluster = signature.cluster if signature.cluster and config.cluster == (1, 1, 1) else config.cluster
    for name, given, fixed in (
        ("block", config.block, signature.block),
        ("cluster", cluster, signature.cluster),
    ):
        if fixed and given != fixed:
            raise InputError(
                f"{function.name} cannot be launched with a {name} of {format_shape(given)}; "
                f"its source fixes {format_shape(fixed)}"
            )
    check_configuration(
        function.name,
        target,
        config.grid if math.prod(config.grid) else cluster,
        config.block,
        cluster,
        function.shared_bytes + config.shared_bytes,
        function.registers,
        function.max_threads,
    )
