"""A generated source: constants, declarations, and an entry point that matches the launch's arguments."""

import hashlib

from kimectl.base.dtypes import DType
from kimectl.base.sizes import Size, canonical, combine, names_in
from kimectl.base.targets import Target
from kimectl.families.task import KernelJob, Task
from kimectl.ir.operand import ALIGNMENT, Operand
from kimectl.nvrtc.model import Job, Options, Source
from kimectl.plan import wire
from kimectl.plan.launch import Argument, Integer, Launch, MapArgument, Pointer

# Left to itself the compiler fuses multiplications and additions differently from kernel to kernel,
# and a row's bits would depend on its bucket. The second flag lets generic lambdas compile.
OPTIONS = Options(flags=("--fmad=false", "--device-as-default-execution-space"))


def pointer(operand: Operand) -> Pointer:
    """To its first element."""
    return Pointer(operand.buffer, canonical(combine("*", operand.offset, operand.dtype.bytes)))


class KernelSource:
    def __init__(self, family: str, *headers: str, **constants: int | float | DType) -> None:
        self._family, self._headers = family, list(headers)
        self._parameters: list[tuple[str, Argument]] = []
        self.declarations: list[str] = []
        self.define(**constants)

    def define(self, **constants: int | float | DType) -> None:
        for name, value in constants.items():
            if isinstance(value, DType):
                self.declarations.append(f"using {name} = {value};")
            else:
                ctype = {bool: "bool", int: "int", float: "f64"}[type(value)]
                self.declarations.append(f"constexpr {ctype} {name} = {str(value).lower()};")

    def include(self, header: str) -> None:
        self._headers.append(header)

    def parameter(self, ctype: str, argument: Argument) -> str:
        """Adds a kernel parameter, and returns its name."""
        self._parameters.append((ctype, argument))
        return f"p{len(self._parameters) - 1}"

    def integer(self, size: Size, ctype: str = "i32") -> str:
        return self.parameter(ctype, Integer(size, ctype))

    def live(self, task: Task, size: Size) -> str:
        """Its value at the call's true sizes, which a launch that is bound at its bucket's must read."""
        own = self.integer(size)
        if names_in(size).isdisjoint(task.device_dims):
            return own
        sizes = self._once("const i32*", Pointer(wire.SIZES))

        def text(size: Size) -> str:
            if not isinstance(size, tuple):
                return (
                    f"__ldcg({sizes} + {task.device_dims.index(size)})"
                    if isinstance(size, str)
                    else str(size)
                )
            symbol, left, right = size[0], text(size[1]), text(size[2])
            if symbol.isalpha():
                return f"{symbol.replace('cdiv', 'ceil_div')}({left}, {right})"
            return f"({left} {symbol.replace('//', '/')} {right})"

        return f"({sizes} ? {text(size)} : {own})"

    def if_live(self, task: Task, rows: Size, block_rows: int, call: str) -> str:
        """`call`, which a block that has none of the true rows leaves out."""
        if names_in(rows).isdisjoint(task.device_dims):
            return call
        idle = "allow_next_kernel(), await_previous_kernel()"
        return f"if (blockIdx.x * {block_rows} < {self.live(task, rows)}) {call}; else {idle}"

    def faults(self) -> str:
        self.require("common/faults.cuh")
        return f"Faults{{{self._once('i64*', Pointer(wire.FAULT))}}}"

    def require(self, header: str) -> None:
        """Includes a header that needs no constant, so that the declarations can use it."""
        if (line := f'#include "{header}"') not in self.declarations:
            self.declarations.append(line)

    def _once(self, ctype: str, argument: Argument) -> str:
        if (ctype, argument) in self._parameters:
            return f"p{self._parameters.index((ctype, argument))}"
        return self.parameter(ctype, argument)

    def tensor_map(self, tensor_map: MapArgument) -> str:
        return self.parameter("const __grid_constant__ TensorMap", tensor_map)

    def result(self, task: Task, live: bool = False) -> str:
        """Defines what common/result.cuh needs, and returns the Result of the task's first output.

        With `live`, it has only the call's true rows.
        """
        return self.results(task.parts[0], task.real, live)[0]

    def results(self, task: Task, real: DType | None = None, live: bool = False) -> list[str]:
        """The same for all its outputs, which must have one dtype."""
        # A run may end in a padded row's padding.
        alignment = min(ALIGNMENT if each.layout == "padded" else each.alignment for each in task.outputs)
        self.define(Real=real or task.real, Output=task.output.dtype, OUTPUT_ALIGNMENT=alignment)
        results = []
        for output in task.outputs:
            data = self.parameter("Output*", Pointer(output.buffer))
            rows = self.live(task, output.rows) if live else self.integer(output.rows)
            sizes = ", ".join(map(self.integer, (output.columns, output.pitch)))
            results.append(f"Result{{{data}, {rows}, {sizes}}}")
        return results

    def finish(self, call: str, target: Target, blocks: Size, threads: int, resident: int = 1) -> KernelJob:
        """The job of a kernel whose body is `call`, with registers for `resident` blocks at once."""
        self.declarations.insert(0, f"constexpr int THREADS = {threads};")
        parameters = ", ".join(f"{ctype} p{index}" for index, (ctype, _) in enumerate(self._parameters))
        lines = [
            '#include "common/math.cuh"',
            '#include "common/vector.cuh"',
            *self.declarations,
            *(f'#include "{header}"' for header in self._headers),
            f'extern "C" __global__ void __launch_bounds__(THREADS, {resident}) ENTRY({parameters}) {{',
            f"  {call};",
            "}\n",
        ]
        text = "\n".join(lines)
        name = f"{self._family}_{hashlib.sha256(text.encode()).hexdigest()[:10]}"
        arguments = tuple(argument for _, argument in self._parameters)
        launch = Launch(name, (blocks, 1, 1), (threads, 1, 1), arguments, overlap=target.overlaps_launches)
        return KernelJob(
            Job(Source(text.replace("ENTRY", name), f"{name}.cu"), target, OPTIONS), name, launch
        )
