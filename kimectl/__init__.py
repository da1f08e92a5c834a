"""Compile, tune, verify and profile GPU kernels, and run the resulting plans.

The names in `__all__`, `kimectl.torch` and the command line are the public interface;
the other modules are not.
"""

import importlib
from typing import TYPE_CHECKING, Any

from kimectl.base.errors import (
    CheckError,
    CompileError,
    InputError,
    KimeError,
    MachineError,
    needing_packages,
)

if TYPE_CHECKING:
    from kimectl.bench.api import run_bench
    from kimectl.bench.report import Report
    from kimectl.build.api import compile, spec_text
    from kimectl.callables.declare import case
    from kimectl.custom.compiled import CompiledKernel, compile_kernel
    from kimectl.custom.loaded import LoadedKernel
    from kimectl.custom.maps import TensorMap, tensor_map
    from kimectl.gate.api import run_gate
    from kimectl.gate.verdicts import Judgement
    from kimectl.models.language import LanguageModel
    from kimectl.models.loading import load_model
    from kimectl.models.model import Model
    from kimectl.models.steps import CachedSequence, Step
    from kimectl.nvrtc.launch_config import LaunchConfig
    from kimectl.plan.model import Memory, Plan
    from kimectl.runtime.gpu_plan import device_memory
    from kimectl.runtime.loaded import LoadedPlan
    from kimectl.runtime.loading import load

__version__ = "0.1.0"
__all__ = [
    "CachedSequence",
    "CheckError",
    "CompileError",
    "CompiledKernel",
    "InputError",
    "Judgement",
    "KimeError",
    "LanguageModel",
    "LaunchConfig",
    "LoadedKernel",
    "LoadedPlan",
    "MachineError",
    "Memory",
    "Model",
    "Plan",
    "Report",
    "Step",
    "TensorMap",
    "case",
    "compile",
    "compile_kernel",
    "device_memory",
    "load",
    "load_model",
    "run_bench",
    "run_gate",
    "spec_text",
    "tensor_map",
]

# Imported on first use, so that a server never pays for the compiler, nor `--help` for either.
_HOMES = {
    "CachedSequence": "models.steps",
    "CompiledKernel": "custom.compiled",
    "Judgement": "gate.verdicts",
    "LanguageModel": "models.language",
    "LaunchConfig": "nvrtc.launch_config",
    "LoadedKernel": "custom.loaded",
    "LoadedPlan": "runtime.loaded",
    "Memory": "plan.model",
    "Model": "models.model",
    "Plan": "plan.model",
    "Report": "bench.report",
    "Step": "models.steps",
    "TensorMap": "custom.maps",
    "case": "callables.declare",
    "compile": "build.api",
    "compile_kernel": "custom.compiled",
    "device_memory": "runtime.gpu_plan",
    "load": "runtime.loading",
    "load_model": "models.loading",
    "run_bench": "bench.api",
    "run_gate": "gate.api",
    "spec_text": "build.api",
    "tensor_map": "custom.maps",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'kimectl' has no attribute '{name}'")
    with needing_packages(f"kimectl.{name}"):
        return getattr(importlib.import_module(f"kimectl.{_HOMES[name]}"), name)
