"""What NVML says of a GPU. Nothing here changes a setting, and what NVML lacks is None."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pynvml

from kimectl.runtime.core.device import Gpu

_THROTTLE_REASONS = {
    pynvml.nvmlClocksThrottleReasonApplicationsClocksSetting: "a clock setting",
    pynvml.nvmlClocksThrottleReasonSwPowerCap: "the power limit",
    pynvml.nvmlClocksThrottleReasonHwSlowdown: "a hardware slowdown",
    pynvml.nvmlClocksThrottleReasonSyncBoost: "sync boost",
    pynvml.nvmlClocksThrottleReasonSwThermalSlowdown: "temperature",
    pynvml.nvmlClocksThrottleReasonHwThermalSlowdown: "temperature",
    pynvml.nvmlClocksThrottleReasonHwPowerBrakeSlowdown: "the power brake",
}
_POLL_SECONDS = 0.002


@dataclass(frozen=True)
class Conditions:
    gpu: str
    sm_mhz: int | None
    memory_mhz: int | None
    throttle_reasons: tuple[str, ...]
    other_processes: int | None


def worst_conditions(gpu: str, readings: Sequence[Conditions]) -> Conditions:
    """The lowest clocks, every throttle reason, and the most other processes."""
    return Conditions(
        gpu,
        min((each.sm_mhz for each in readings if each.sm_mhz), default=None),
        min((each.memory_mhz for each in readings if each.memory_mhz), default=None),
        tuple(sorted({reason for each in readings for reason in each.throttle_reasons})),
        max((each.other_processes for each in readings if each.other_processes is not None), default=None),
    )


class Sensors:
    def __init__(self, gpu: Gpu) -> None:
        self._name = gpu.name
        try:
            pynvml.nvmlInit()
            # NVML numbers GPUs in its own order, and ignores CUDA_VISIBLE_DEVICES.
            self._handle = pynvml.nvmlDeviceGetHandleByPciBusId(gpu.bus_id)
        except pynvml.NVMLError:
            self._handle = None

    def _read(self, query: Callable[..., Any], *arguments: int) -> Any:
        try:
            return None if self._handle is None else query(self._handle, *arguments)
        except pynvml.NVMLError:
            return None

    def conditions(self) -> Conditions:
        """As seen by a process that uses the GPU itself."""
        sm_mhz = self._read(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM)
        memory_mhz = self._read(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_MEM)
        held = self._read(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons) or 0
        reasons = sorted({reason for bit, reason in _THROTTLE_REASONS.items() if held & bit})
        # In a container NVML gives the host's process ids, so ours is counted off, not looked for.
        users = self._read(pynvml.nvmlDeviceGetComputeRunningProcesses)
        return Conditions(self._name, sm_mhz, memory_mhz, tuple(reasons), len(users) - 1 if users else None)

    def watts(self, after: float, seconds: float) -> float | None:
        """The board's mean power over `seconds`, starting `after` seconds from now.

        The energy counter moves in steps up to 0.1 s apart, so the slope is taken from one step to another.
        """
        if self._read(pynvml.nvmlDeviceGetTotalEnergyConsumption) is None:
            return None
        time.sleep(after)
        end, first_seen = time.perf_counter() + seconds, dict[int, float]()
        while time.perf_counter() < end:
            if millijoules := self._read(pynvml.nvmlDeviceGetTotalEnergyConsumption):
                first_seen.setdefault(millijoules, time.perf_counter())
            time.sleep(_POLL_SECONDS)
        steps = list(first_seen.items())[1:]
        if len(steps) < 2:
            return None
        return (steps[-1][0] - steps[0][0]) / 1e3 / (steps[-1][1] - steps[0][1])
