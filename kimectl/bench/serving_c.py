"""Calls as a server in C makes them: a plan's export, built with gcc and timed inside that library."""

import ctypes
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kimectl.base.errors import CheckError, InputError, MachineError
from kimectl.export.project import project_files, write_project
from kimectl.plan.model import Plan

_TIMER = Path(__file__).with_name("enqueues.c")


class Call(NamedTuple):
    """Of dense torch tensors on the GPU."""

    dims: Mapping[str, int]
    inputs: dict[str, Any]
    out: dict[str, Any]


class ExportedPlan:
    """Built in `folder`. Raises InputError if the export is refused, or there is no gcc."""

    def __init__(self, plan: Plan, folder: Path) -> None:
        if not shutil.which("gcc"):
            raise InputError("gcc is not installed")
        write_project(project_files(plan, "kime"), folder)
        self._plan, self._file, library = plan, folder / "weights.kime", folder / "libplan.so"
        options = ("-std=c11", "-O2", "-shared", "-fPIC", "-pthread", "-Iinclude", "-o", library)
        words = ("gcc", *options, *folder.glob("src/*.c"), _TIMER, "-ldl")
        built = subprocess.run(
            [*map(str, words)], cwd=folder, capture_output=True, text=True, errors="replace"
        )
        if built.returncode:
            raise MachineError(f"gcc could not build the export of {plan.name}:\n{built.stderr[-2000:]}")
        plan.save(self._file)
        self._library = ctypes.CDLL(str(library))
        self._library.kime_last_error.restype = ctypes.c_char_p

    def time(self, device: int, bursts: Sequence[Sequence[Call]]) -> list[float]:
        """The host's microseconds for a call in each burst. All the bursts have one length."""
        plan, words = self._plan, []
        for call in (call for burst in bursts for call in burst):
            tensors = call.inputs | call.out
            words += [call.dims[dim] for dim in plan.programs[0].buckets[0].dims]
            for each in plan.inputs + plan.outputs:
                words += [tensors[each.name].data_ptr(), tensors[each.name].nbytes]
        rows, times = (ctypes.c_int64 * len(words))(*words), (ctypes.c_double * len(bursts))()
        if self._library.time_enqueues(bytes(self._file), device, len(bursts), len(bursts[0]), rows, times):
            raise CheckError(f"the export failed: {self._library.kime_last_error().decode(errors='replace')}")
        return list(times)
