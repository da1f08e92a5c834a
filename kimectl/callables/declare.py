"""`kimectl.case`, which declares a function as something to verify and time. It needs no torch."""

import inspect
import itertools
import math
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from kimectl.base.errors import InputError, suggest
from kimectl.base.parameters import BY_NAME, FUNCTION, TEXT, Kind, expect

Function = Callable[..., Any]
Count = float | Callable[..., float]
Tolerance = float | Mapping[str, float] | None

DEVICE = "device"
_MOST_SIZES = 1000


def _is_count(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < 2**80


def _is_share(value: Any) -> bool:
    return _is_count(value) and value < 1


_COUNT = Kind("a number, or a function of the sizes", lambda value: callable(value) or _is_count(value))
_SIZE = Kind("a whole number, or a list of them", lambda value: type(value) is int and 0 <= value < 2**63)
_SECONDS = Kind("seconds, up to a day", lambda value: _is_count(value) and 0 < value <= 86400)
_NAME = Kind(
    "letters, digits, '_', '-' and '.'",
    lambda value: TEXT.fits(value) and bool(re.fullmatch(r"[\w.-]+", value)),
)
_TOLERANCE = Kind(
    "a relative error below 1, or a dict of them by result",
    lambda value: all(map(_is_share, value.values())) if BY_NAME.fits(value) else _is_share(value),
)


@dataclass(frozen=True)
class Call:
    """A function, and what it may do to the tensors that it is given."""

    function: Function
    writes: tuple[str, ...] = ()
    updates: tuple[str, ...] = ()
    scratch: tuple[str, ...] = ()

    @property
    def changes(self) -> tuple[str, ...]:
        return (*self.writes, *self.updates, *self.scratch)


@dataclass(eq=False)
class DeclaredCase:
    """It stands for its function, which can still be called."""

    name: str
    call: Call
    sizes: tuple[dict[str, int], ...]
    inputs: Function
    expect: Function
    flops: Count
    bytes: Count | None
    tolerance: Tolerance
    timeout: float
    home: Mapping[str, Any] = field(repr=False)  # the globals of the module that declared it
    uses: int = 0  # calls by others than kimectl

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        self.uses += 1
        return self.call.function(*arguments, **keywords)

    def work(self, dims: Mapping[str, int]) -> tuple[int, int | None]:
        """Its FLOPs, and its bytes if it declares them."""

        def count(role: str, given: Count) -> int:
            value = given(**arguments_for(given, role, dims)) if callable(given) else given
            if not _is_count(value):
                raise InputError(f"{role} gave {value!r}, which is no count")
            return math.ceil(value)

        return count("flops", self.flops), None if self.bytes is None else count("bytes", self.bytes)


# All that this process has declared. A loop may declare several under one Python name.
DECLARED: list[DeclaredCase] = []


def case(
    *mistaken: object,
    inputs: Function | None = None,
    expect: Function | None = None,
    sizes: Mapping[str, int | Sequence[int]] | Sequence[Mapping[str, int]] | None = None,
    flops: Count = 0,
    bytes: Count | None = None,
    writes: str | Sequence[str] = (),
    updates: str | Sequence[str] = (),
    scratch: str | Sequence[str] = (),
    tolerance: Tolerance = None,
    timeout: float = 300.0,
    name: str | None = None,
) -> Callable[[Function], DeclaredCase]:
    """Declares the decorated function as a case for `bench`, `profile` and `gate`.

    `inputs` makes a dict of random torch tensors from the sizes and `device`. The function and `expect` take
    those by name, and so do `flops` and `bytes` the sizes. `sizes` is a dict, whose lists are combined in
    every way, or a list of dicts. The results are what the function returns, the tensors that it `writes`
    whole, and those that it `updates` in place. What it leaves in `scratch` does not matter. `tolerance` is
    the relative error allowed, and `timeout` the seconds that it may take to compile and tune itself.
    """
    if mistaken or inputs is None or expect is None:
        raise InputError("kimectl.case takes keywords, and needs two: @kimectl.case(inputs=..., expect=...)")
    _check(inputs, expect, flops, bytes, tolerance, timeout, name)
    roles = _names(writes=writes), _names(updates=updates), _names(scratch=scratch)
    changed = [each for role in roles for each in role]
    if twice := [each for each in changed if changed.count(each) > 1]:
        raise InputError(f"'{twice[0]}' is named twice among writes, updates and scratch")
    every, home = _combinations({} if sizes is None else sizes), sys._getframe(1).f_globals

    def declare(function: Function) -> DeclaredCase:
        if not callable(function):
            raise InputError(f"kimectl.case decorates a function, not {type(function).__name__}")
        plain = function.call.function if isinstance(function, DeclaredCase) else function
        if expect in (function, plain):
            raise InputError("expect is the call itself, which checks nothing; compute it in another way")
        label = name or getattr(plain, "__name__", "")
        if not _NAME.fits(label):
            raise InputError("this function has no name of its own; give the case one with name=")
        DECLARED.append(
            DeclaredCase(
                label, Call(plain, *roles), every, inputs, expect, flops, bytes, tolerance, timeout, home
            )
        )
        return DECLARED[-1]

    return declare


def _check(
    inputs: object, expected: object, flops: object, moved: object, tolerance: object, *rest: object
) -> None:
    timeout, name = rest
    expect(FUNCTION, inputs=inputs, expect=expected)
    expect(_COUNT, flops=flops)
    expect(_COUNT.or_none(), bytes=moved)
    expect(_TOLERANCE.or_none(), tolerance=tolerance)
    expect(_SECONDS, timeout=timeout)
    expect(_NAME.or_none(), name=name)


def _names(**role: str | Sequence[str]) -> tuple[str, ...]:
    expect(TEXT.or_several(), **role)
    (names,) = role.values()
    return (names,) if isinstance(names, str) else tuple(names)


def _combinations(sizes: Any) -> tuple[dict[str, int], ...]:
    expect(BY_NAME.or_several(), sizes=sizes)
    found: list[dict[str, int]] = []
    for group in [sizes] if isinstance(sizes, Mapping) else sizes:
        axes = {
            name: each if isinstance(each, list | tuple | range) else [each] for name, each in group.items()
        }
        if bad := [name for name in axes if name == DEVICE or not name.isidentifier()]:
            raise InputError(f"a size cannot be called '{bad[0]}'")
        if len(found) + math.prod(map(len, axes.values())) > _MOST_SIZES:
            raise InputError(f"sizes has more than {_MOST_SIZES} combinations")
        for name, size in ((name, size) for name, axis in axes.items() for size in axis):
            expect(_SIZE, **{f"the size {name}": size})
        found += [dict(zip(axes, each, strict=True)) for each in itertools.product(*axes.values())]
    if not found:
        raise InputError("sizes holds an empty list, so there is nothing to measure")
    return tuple(found)


def arguments_for(
    function: Function, role: str, offered: Mapping[str, Any], if_named: Collection[str] = ()
) -> dict[str, Any]:
    """Those of `offered` that the function names. With `**rest` it gets all but those `if_named`."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        raise InputError(f"{role} does not name its parameters; call it from a Python function") from None
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    for each in named:
        if each.default is each.empty and each.name not in offered:
            raise InputError(
                f"{role} takes '{each.name}', which it is not given{suggest(each.name, offered)}"
            )
    taken = {each.name for each in named}
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        taken |= offered.keys() - if_named
    return {name: value for name, value in offered.items() if name in taken}
