"""What `torch.compile`'s `options=` and `mode=` may say."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from kimectl.base.errors import InputError, suggest
from kimectl.base.files import StrPath
from kimectl.base.parameters import BY_NAME, FLAG, PATH, TEXT, Kind, expect
from kimectl.base.targets import parse_target

_COUNT = Kind("a whole number from 1 up", lambda value: type(value) is int and value > 0)
# A plan's call is one CUDA graph in any mode, so a mode decides only whether to tune.
_TUNES = {
    "default": False,
    "reduce-overhead": False,
    "max-autotune": True,
    "max-autotune-no-cudagraphs": True,
}


@dataclass(frozen=True)
class Options:
    freeze: bool = False  # plans hold the parameters as weights
    tune: bool = False
    lock: StrPath | None = None  # a folder, with a lock file for each plan
    arch: str | None = None
    min_ops: int = 4  # in a run with no product, convolution or attention
    max_builds: int = 16  # for each run of ops


def read_options(mode: str | None, given: Mapping[str, Any] | None) -> Options:
    expect(BY_NAME.or_none(), options=given)
    if (mode := mode or "default") not in _TUNES:
        raise InputError(f"the backend kimectl has no mode '{mode}'{suggest(str(mode), _TUNES)}")
    known = [each.name for each in fields(Options)]
    for name in given or ():
        if name not in known:
            raise InputError(f"the backend kimectl has no option '{name}'{suggest(name, known)}")
    chosen: dict[str, Any] = {"tune": _TUNES[mode], **(given or {})}
    options = Options(**chosen)
    expect(FLAG, freeze=options.freeze, tune=options.tune)
    expect(PATH.or_none(), lock=options.lock)
    expect(TEXT.or_none(), arch=options.arch)
    expect(_COUNT, min_ops=options.min_ops, max_builds=options.max_builds)
    if options.arch is not None:
        parse_target(options.arch)
    return options
