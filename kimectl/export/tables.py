"""The generated files: a plan's counts, its tables and its code. c/src/tables.h has their types."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError
from kimectl.base.faults import Fault
from kimectl.base.sizes import product, resolve
from kimectl.base.targets import TARGETS
from kimectl.base.tensors import CELL_BYTES, SLOT_TABLE_BYTES, Tensor, Weight
from kimectl.export.c_text import Definitions, braces, fields, string, words
from kimectl.export.launches import (
    LaunchTables,
    Place,
    bucket_places,
    may_have_large_clusters,
    shared_places,
)
from kimectl.plan import wire
from kimectl.plan.file import FORMAT
from kimectl.plan.launch import ADDRESS_ALIGNMENT, Launch
from kimectl.plan.model import Bucket, Plan, Program
from kimectl.tensorio.casts import bands
from kimectl.tensorio.values import row_chunks

_MOST_STATE_ROWS = 2**31 - 1  # kernels count them in an i32


def generated_files(plan: Plan, prefix: str) -> dict[str, str]:
    """By their paths in the project."""
    writer = _Writer(plan, prefix)
    tables = writer.tables()
    externs = "".join(f"extern const uint64_t {name}[];\n" for name in writer.images.values())
    code = "".join(words(name, image) for image, name in writer.images.items())
    return {
        "src/counts.h": _counts(plan),
        "src/tables.c": f'#include "tables.h"\n\n{externs}\n{writer.definitions}\n{tables}',
        "src/code.c": f"#include <stdint.h>\n\n{code}",
    }


def _counts(plan: Plan) -> str:
    counts = {
        "DIM_COUNT": len(plan.programs[0].buckets[0].dims),
        "STATE_DIM_COUNT": len(plan.state_dims),
        "TENSOR_COUNT": len(plan.inputs + plan.outputs),
        "STATE_COUNT": len(plan.state),
        "WEIGHT_COUNT": len(plan.weights),
        "MOST_ARGUMENTS": max(
            (len(launch.arguments) for program in plan.programs for launch in program.launches), default=0
        ),
        "ADDRESS_ALIGNMENT": ADDRESS_ALIGNMENT,
        "CELL_BYTES": CELL_BYTES,
        "SLOT_TABLE_BYTES": SLOT_TABLE_BYTES,
    }
    return "enum {\n" + "".join(f"  {name} = {count},\n" for name, count in counts.items()) + "};\n"


def _fault_pattern(fault: Fault) -> str:
    value, limit = -111, -222
    return fault.message(value, limit).replace(str(value), "\1").replace(str(limit), "\2")


def _stored_weight(weight: Weight) -> str:
    held = weight.held
    return fields(
        tensor=string(f"weights/{weight.name}"),
        dtype=string(held.dtype.safetensors),
        rows=held.rows,
        columns=held.columns,
        chunk_rows=next(row_chunks(weight), (0, 0))[1],
        bytes=weight.bytes,
        dtype_code=wire.SMALL_FORM if weight.quantization else wire.DTYPE_CODES[held.dtype],
        least_nan=hex(bands(held.dtype, DType.F64).nan if held.dtype.is_float else 0),
    )


def _most_state(plan: Plan, dim: str) -> int:
    rows = (resolve(each.shape[1:-1], plan.state_dims) for each in plan.state if each.shape[:1] == (dim,))
    return _MOST_STATE_ROWS // max(map(math.prod, rows), default=1)


class _Writer:
    def __init__(self, plan: Plan, prefix: str) -> None:
        self._plan, self._prefix = plan, prefix
        self.definitions = Definitions()
        self.images: dict[bytes, str] = {}  # the cubins and PTX, with their arrays' names
        self._array = self.definitions.array
        with self._refusing("its dims"):
            if len({tuple(tuple(each.dims.items()) for each in one.buckets) for one in plan.programs}) > 1:
                raise InputError("its architectures have different buckets")
            if not plan.programs[0].buckets:
                raise InputError("it has no bucket")
        self._launches = LaunchTables(plan, self.definitions)

    @contextmanager
    def _refusing(self, part: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"cannot export {self._plan.name}, because of {part}: {error}") from None

    def tables(self) -> str:
        plan, launches = self._plan, self._launches
        newest_first = sorted(
            plan.programs, key=lambda each: (TARGETS[each.arch].capability, each.arch), reverse=True
        )
        programs = [self._program(program) for program in newest_first]
        cubins = [
            braces((string(f"kernels/{program.arch}/{kernel.name}/cubin"), string(kernel.sha256)))
            for program in plan.programs
            for kernel in program.kernels
        ]
        with self._refusing("its shapes"):
            conditions = [braces((launches.size(each.holds), string(each.text))) for each in plan.conditions]
            tensors, state = (
                list(map(self._sized, each)) for each in (plan.inputs + plan.outputs, plan.state)
            )
        members = {
            "description": self._description(),
            "newest_format": FORMAT,
            # The mover has done so since plans have had state, and they have stated their versions since.
            "skips_null_outputs": int(self._has_movers and bool(plan.state or plan.versions)),
            "program_count": len(programs),
            "cubin_count": len(cubins),
            "condition_count": len(conditions),
            "fault_count": len(Fault),
            "programs": self._array("Program", "programs", programs),
            "cubins": self._array("StoredCubin", "cubins", cubins),
            "conditions": self._array("Condition", "conditions", conditions),
            "faults": self._array("const char *", "faults", (string(_fault_pattern(each)) for each in Fault)),
            "weights": self._array("StoredWeight", "weights", map(_stored_weight, plan.weights)),
            "tensors": self._array("SizedTensor", "sized", tensors),
            "state": self._array("SizedTensor", "sized", state),
            "nodes": self._array("SizeNode", "nodes", launches.nodes.rows),
            "maps": self._array("MapRecipe", "maps", launches.maps.rows),
            "places": self._array("Place", "places", launches.places.rows),
        }
        body = "".join(f"  .{name} = {value},\n" for name, value in members.items())
        return f"const Tables {self._prefix}_tables = {{\n{body}}};\n"

    @property
    def _has_movers(self) -> bool:
        return any(program.movers for program in self._plan.programs)

    def _description(self) -> str:
        plan, buckets = self._plan, self._plan.programs[0].buckets
        tensor, dim = f"{self._prefix}_tensor", f"{self._prefix}_dim"
        dims = [(string(name), size, buckets[-1].dims[name]) for name, size in buckets[0].dims.items()]
        state_dims = [(string(name), size, _most_state(plan, name)) for name, size in plan.state_dims.items()]
        return fields(
            name=string(plan.name),
            key=string(plan.key),
            architectures=string(", ".join(program.arch for program in plan.programs)),
            tensors=self._array(tensor, "tensors", map(self._described, plan.inputs + plan.outputs)),
            weights=self._array(tensor, "tensors", (self._described(each.held) for each in plan.weights)),
            dims=self._array(dim, "dims", map(braces, dims)),
            state_dims=self._array(dim, "dims", map(braces, state_dims)),
            input_count=len(plan.inputs),
            output_count=len(plan.outputs),
            weight_count=len(plan.weights),
            dim_count=len(dims),
            state_dim_count=len(state_dims),
            has_state=bool(plan.state),
            has_device_sizes=self._has_movers,
        )

    def _described(self, tensor: Tensor | Weight) -> str:
        shape = self._array(
            "int64_t", "shape", (each if isinstance(each, int) else -1 for each in tensor.shape)
        )
        return braces(
            (string(tensor.name), string(str(tensor.dtype)), tensor.dtype.bytes, len(tensor.shape), shape)
        )

    def _sized(self, tensor: Tensor) -> str:
        size = self._launches.size
        extents = self._array("Size", "extents", map(size, tensor.shape))
        return braces((size(product((tensor.dtype.bytes, *tensor.shape))), extents))

    def _program(self, program: Program) -> str:
        kernels = {kernel.name: index for index, kernel in enumerate(program.kernels)}
        weights = {weight.name: index for index, weight in enumerate(self._plan.weights)}
        places = shared_places(self._plan, program)
        buckets = [self._bucket(program, bucket, kernels) for bucket in program.buckets]
        slots = [
            fields(
                weight=weights[slot.weight],
                pack=self._step(slot.weight, slot.pack, kernels, places),
                offset=slot.offset,
                is_lossless=slot.is_lossless,
            )
            for slot in program.slots
        ]
        folds = [self._step(fold.name, fold.launch, kernels, places) for fold in program.folds]
        major, minor = TARGETS[program.arch].capability
        return fields(
            arch=string(program.arch),
            major=major,
            minor=minor,
            is_specific=program.arch.endswith("a"),
            shared_bytes=max((kernel.shared_bytes for kernel in program.kernels), default=0),
            weight_bytes=program.weight_bytes,
            kernel_count=len(kernels),
            slot_count=len(slots),
            fold_count=len(folds),
            bucket_count=len(buckets),
            kernels=self._array("Kernel", "kernels", self._kernels(program)),
            slots=self._array("Slot", "slots", slots),
            folds=self._array("Step", "folds", folds),
            buckets=self._array("Bucket", "buckets", buckets),
        )

    def _kernels(self, program: Program) -> Iterator[str]:
        launches = program.launches
        overlapping = {launch.kernel for launch in launches if launch.overlap}
        clustered = {launch.kernel for launch in launches if may_have_large_clusters(launch)}
        is_portable = not program.arch.endswith("a")
        for kernel in program.kernels:
            yield fields(
                function=string(kernel.function),
                cubin=self._image(kernel.cubin),
                ptx=self._image(kernel.ptx.encode("ascii", errors="replace")) if is_portable else "NULL",
                shared_bytes=kernel.shared_bytes,
                overlaps=kernel.name in overlapping,
                has_large_clusters=kernel.name in clustered,
            )

    def _image(self, content: bytes) -> str:
        return self.images.setdefault(content, f"{self._prefix}_image{len(self.images)}")

    def _bucket(self, program: Program, bucket: Bucket, kernels: Mapping[str, int]) -> str:
        places, movers = bucket_places(self._plan, program, bucket), program.movers
        called = (movers.inward, *bucket.steps, movers.outward) if movers else bucket.steps
        steps = [self._step(step.line, step.launch, kernels, places) for step in called]
        inward = [steps.pop(0)] if movers else []
        return fields(
            dims=self._array("int64_t", "sizes", (bucket.dims[name] for name in program.buckets[0].dims)),
            arena_bytes=bucket.arena_bytes,
            scratch_bytes=bucket.scratch_bytes,
            step_count=len(steps),
            steps=self._array("Step", "steps", steps),
            inward=self._array("Step", "inward", inward),
        )

    def _step(
        self, line: str, launch: Launch, kernels: Mapping[str, int], places: Mapping[str, Place]
    ) -> str:
        with self._refusing(f"the launch of '{line}'"):
            return self._launches.step(line, launch, kernels[launch.kernel], places)
