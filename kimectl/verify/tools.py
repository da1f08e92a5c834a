"""A GPU set up for measuring: one stream, and the kernels of kernels/bench/tools.cu."""

from collections.abc import Sequence

import numpy as np

from kimectl.base.dtypes import Array, DType
from kimectl.base.files import KERNELS
from kimectl.base.sizes import ceil_div, resolve
from kimectl.families.codegen.source import OPTIONS
from kimectl.families.task import Dims
from kimectl.ir.operand import Operand
from kimectl.nvrtc.build import compile_source
from kimectl.nvrtc.model import Job, read_source
from kimectl.plan.launch import Argument, Integer, Launch, Real
from kimectl.plan.wire import DTYPE_CODES
from kimectl.runtime.arrays import download
from kimectl.runtime.core.device import context_of, find_gpu
from kimectl.runtime.core.driver import check, cuda
from kimectl.runtime.core.launch import Launcher, Module, ModuleTable
from kimectl.runtime.core.resources import DeviceMemory, Stream, set_bytes
from kimectl.verify.device_arrays import DeviceMath
from kimectl.verify.samples import Distribution
from kimectl.verify.tolerance import OWN_SLACK, Comparison

_THREADS = 256
_TOTALS = 7


class DeviceTools:
    """It makes its GPU's context current in this thread, for good."""

    def __init__(self, device: str = "cuda") -> None:
        self.gpu = find_gpu(device)
        check(cuda.cuCtxSetCurrent(context_of(self.gpu).handle))
        self.stream = Stream()
        self.code = ModuleTable(self.gpu)
        tools = compile_source(Job(read_source(KERNELS / "bench/tools.cu"), self.gpu.target, OPTIONS))
        self._tools = {each.name: Module(tools.cubin, each.symbol, 0) for each in tools.functions}
        self._totals = DeviceMemory(8 * _TOTALS, "totals")
        self._ticks = DeviceMemory(4, "a counter")
        self.math = DeviceMath(self.gpu, self.stream)

    def copy(self, to: int, source: int, size: int) -> None:
        check(cuda.cuMemcpyDtoDAsync(to, source, size, self.stream.handle))

    def set_bytes(self, address: int, value: int, size: int) -> None:
        set_bytes(address, value, size, self.stream.handle)

    def fill(self, address: int, dtype: DType, count: int, distribution: Distribution, seed: int) -> None:
        shape = (Real(distribution.shift), Real(distribution.scale), Integer(int(distribution.folded)))
        self._run("fill", count, (address, Integer(DTYPE_CODES[dtype]), count, seed, *shape))

    def compare(
        self, result: int, reference: int, stored: Operand, dims: Dims, tolerance: float
    ) -> Comparison:
        rows, columns, pitch = resolve((stored.rows, stored.columns, stored.pitch), dims)
        self.set_bytes(self._totals.address, 0, self._totals.bytes)
        dtype, slack = Integer(DTYPE_CODES[stored.dtype]), Real(OWN_SLACK * tolerance, "f64")
        self._run(
            "compare",
            rows * columns,
            (result, reference, dtype, rows, columns, pitch, slack, self._totals.address),
        )
        return Comparison.of(tolerance, rows * columns, self._read_totals(), not stored.dtype.is_float)

    def differ(self, regions: Sequence[tuple[int, int, int]]) -> bool:
        """Whether any (address, other, size) differs from the other, or from 0xFF where the other is 0."""
        self.set_bytes(self._totals.address, 0, self._totals.bytes)
        for region in regions:
            self._run("differ", region[2] // 16 + 32, (*region, self._totals.address))
        return bool(self._read_totals()[0])

    def read_through(self, address: int, size: int) -> None:
        self._run("read_through", size // 16, (address, size // 16, self._totals.address))

    def tick(self) -> None:
        """A tiny, ordinary launch. The kernels before and after it cannot overlap."""
        self._run("tick", 1, (self._ticks.address,))

    def _read_totals(self) -> Array:
        totals = np.empty(_TOTALS)
        download(totals, self._totals.address, self.stream.handle)
        return totals

    def _run(self, tool: str, threads: int, arguments: Sequence[int | Argument]) -> None:
        """Plain integers are addresses and counts, of 64 bits."""
        blocks = min(ceil_div(threads, _THREADS), 8 * self.gpu.multiprocessors)
        recipes = tuple(Integer(each, "u64") if isinstance(each, int) else each for each in arguments)
        Launcher(self._tools[tool], Launch(tool, (blocks, 1, 1), (_THREADS, 1, 1), recipes), {})(
            {}, self.stream.handle
        )
