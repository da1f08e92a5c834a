"""Compile, tune, verify and profile GPU kernels, and run the resulting plans.

The names in `__all__`, `kimectl.torch` and the command line are the public interface; the other modules are not.
"""

import importlib
from typing import TYPE_CHECKING, Any

from kimectl.errors import CheckError, CompileError, InputError, KimeError, MachineError

if TYPE_CHECKING:
    from kimectl.api import compile
    from kimectl.loading import load
    from kimectl.plan.model import Memory, Plan
    from kimectl.runtime.loaded import LoadedPlan

__version__ = "0.1.0"
__all__ = [
    "CheckError",
    "CompileError",
    "InputError",
    "KimeError",
    "LoadedPlan",
    "MachineError",
    "Memory",
    "Plan",
    "compile",
    "load",
]

# Imported on first use, so that a server never pays for the compiler, nor `--help` for either.
_HOMES = {
    "LoadedPlan": "runtime.loaded",
    "Memory": "plan.model",
    "Plan": "plan.model",
    "compile": "api",
    "load": "loading",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'kimectl' has no attribute '{name}'")
    return getattr(importlib.import_module(f"kimectl.{_HOMES[name]}"), name)
