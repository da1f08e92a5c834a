"""Launches as the rows of c/src/tables.h, with sizes and buffers numbered in place of their names."""

import math
import struct
from collections.abc import Mapping

from kimectl.base.errors import InputError
from kimectl.base.sizes import MULTIPROCESSORS, Size
from kimectl.export.c_text import Definitions, Pool, braces, string
from kimectl.plan import wire
from kimectl.plan.launch import (
    OPTIONAL_BUFFERS,
    SCALAR_FORMATS,
    Argument,
    Integer,
    Launch,
    MapArgument,
    Pointer,
    Real,
)
from kimectl.plan.model import Bucket, Plan, Program

# A base of tables.h, and the bytes past it.
Place = tuple[str, int]

_OPERATORS = {
    "+": "OP_ADD",
    "-": "OP_SUBTRACT",
    "*": "OP_MULTIPLY",
    "//": "OP_FLOOR_DIVIDE",
    "%": "OP_MODULO",
    "cdiv": "OP_CEIL_DIVIDE",
    "min": "OP_MIN",
    "max": "OP_MAX",
    "<": "OP_LESS",
    "<=": "OP_LESS_EQUAL",
    "==": "OP_EQUAL",
    "!=": "OP_NOT_EQUAL",
}
_VARIABLES = {
    MULTIPROCESSORS: "VARIABLE_MULTIPROCESSORS",
    wire.FIRST: "VARIABLE_FIRST",
    wire.COUNT: "VARIABLE_ROWS",
    wire.ROW_STRIDE: "VARIABLE_ROW_STRIDE",
    wire.COLUMN_STRIDE: "VARIABLE_COLUMN_STRIDE",
    wire.DTYPE: "VARIABLE_DTYPE",
    wire.CHECK: "VARIABLE_CHECK",
}
_MAP_RANK = 5


def shared_places(plan: Plan, program: Program) -> dict[str, Place]:
    """The buffers that are the same in every bucket."""
    return {
        wire.SIZES: ("BASE_NULL", 0),
        wire.FAULT: ("BASE_FAULT", 0),
        wire.FLAG: ("BASE_FLAG", 0),
        wire.LOGICAL: ("BASE_LOGICAL", 0),
        **{slot.weight: ("BASE_WEIGHTS", slot.offset) for slot in program.slots},
        **{fold.name: ("BASE_WEIGHTS", fold.offset) for fold in program.folds},
        **{tensor.name: (f"BASE_STATE + {index}", 0) for index, tensor in enumerate(plan.state)},
    }


def bucket_places(plan: Plan, program: Program, bucket: Bucket) -> dict[str, Place]:
    """With movers, an input's or an output's own name is that of its fixed buffer."""
    places = {
        each.name: ("BASE_SCRATCH" if each.scratch else "BASE_ARENA", each.offset) for each in bucket.buffers
    }
    places |= shared_places(plan, program)
    for index, tensor in enumerate(plan.inputs + plan.outputs):
        places[wire.given(tensor.name) if program.movers else tensor.name] = f"BASE_TENSORS + {index}", 0
    return places | {each.name: ("BASE_ARENA", each.offset) for each in bucket.fixed}


class LaunchTables:
    """Its errors give only the cause."""

    def __init__(self, plan: Plan, definitions: Definitions) -> None:
        self.nodes, self.maps, self.places = Pool(), Pool(), Pool()
        self._definitions = definitions
        self._variables = dict(_VARIABLES)
        for first, dims in ("DIMS", plan.programs[0].buckets[0].dims), ("STATE_DIMS", plan.state_dims):
            self._variables |= {name: f"VARIABLE_{first} + {index}" for index, name in enumerate(dims)}
        self._sizes: dict[Size, int] = {}
        self._described: dict[tuple[Launch, int], tuple[str, list[str]]] = {}

    def size(self, size: Size) -> int:
        if size not in self._sizes:
            self._sizes[size] = self.nodes.index(self._node(size))
        return self._sizes[size]

    def step(self, line: str, launch: Launch, kernel: int, places: Mapping[str, Place]) -> str:
        if (key := (launch, kernel)) not in self._described:
            self._described[key] = self._describe(launch, kernel)
        description, buffers = self._described[key]
        if unknown := [name for name in buffers if name not in places]:
            raise InputError(f"its buffer '{unknown[0]}' has no place")
        rows = (self.places.index(braces(places[name])) for name in buffers)
        return braces((string(line), description, self._definitions.array("int32_t", "buffers", rows)))

    def _node(self, size: Size) -> str:
        if isinstance(size, tuple):
            if size[0] not in _OPERATORS:
                raise InputError(f"a size uses the unknown operator {size[0]!r}")
            return braces((_OPERATORS[size[0]], self.size(size[1]), self.size(size[2]), 0))
        if isinstance(size, str):
            if size not in self._variables:
                raise InputError(f"a size uses the name '{size}', which has no value")
            return braces(("OP_VARIABLE", 0, 0, self._variables[size]))
        if abs(size) >> 63:
            raise InputError(f"a size uses the number {size}, which does not fit i64")
        return braces(("OP_NUMBER", 0, 0, int(size)))

    def _sides(self, sizes: tuple[Size, ...]) -> str:
        return braces(map(self.size, sizes))

    def _describe(self, launch: Launch, kernel: int) -> tuple[str, list[str]]:
        """What points to its description, and its buffers in the order in which that numbers them."""
        if launch.library:
            raise InputError(
                "it calls cuBLASLt, and exported code uses only the driver; "
                "compile the spec without `cublaslt: true`"
            )
        buffers: dict[str, int] = {}
        arguments = [self._argument(each, buffers) for each in launch.arguments]
        row = (
            kernel,
            *map(self._sides, (launch.grid, launch.block, launch.cluster)),
            self.size(launch.shared_bytes),
            launch.overlap,
            len(arguments),
            self._definitions.array("Argument", "arguments", arguments),
        )
        return self._definitions.array("Launch", "launch", [braces(row)]), list(buffers)

    def _argument(self, argument: Argument, buffers: dict[str, int]) -> str:
        match argument:
            case Real(number, ctype) | Integer(int(number), ctype):
                return braces(("ARG_BITS", 0, 0, 0, _bits(number, ctype)))
            case Integer(size, ctype):
                if ctype not in ("i32", "u32", "i64", "u64"):
                    raise InputError(f"an argument has the unknown type {ctype!r}")
                return braces((f"ARG_{ctype.upper()}", self.size(size), 0, 0, 0))
            case Pointer(buffer, offset):
                start = self.size(0 if buffer in OPTIONAL_BUFFERS else offset)
                return braces(("ARG_POINTER", start, buffers.setdefault(buffer, len(buffers)), 0, 0))
            case MapArgument(over=over, offset=offset):
                number = buffers.setdefault(over, len(buffers))
                return braces(("ARG_MAP", self.size(offset), number, self._map(argument), 0))

    def _map(self, argument: MapArgument) -> int:
        rank, walk = len(argument.extents), argument.im2col
        counts = [
            len(argument.strides) + 1,
            *([len(each) + 2 for each in vars(walk).values()] if walk else []),
        ]
        if (
            not 1 <= rank <= _MAP_RANK
            or set(counts) != {rank}
            or len(argument.box) != (2 if walk else rank)
            or argument.element_bytes not in (1, 2, 4, 8)
            or argument.swizzle not in (0, 32, 64, 128)
        ):
            raise InputError(f"its tensor map of '{argument.over}' is not one that the driver can encode")
        corners = (walk.lower, walk.upper) if walk else ((), ())
        steps = (1, *walk.steps, 1) if walk else (1,) * rank
        form = (rank, argument.element_bytes, argument.swizzle, argument.tf32, bool(walk))
        sizes = map(self._sides, (argument.extents, argument.strides, argument.box))
        return self.maps.index(braces((braces((*form, *map(braces, (*corners, steps)))), *sizes)))


def _bits(number: float, ctype: str) -> str:
    try:
        return hex(int.from_bytes(struct.pack(SCALAR_FORMATS[ctype], number), "little"))
    except (KeyError, struct.error, OverflowError):
        raise InputError(f"its argument {number} does not fit {ctype!r}") from None


def may_have_large_clusters(launch: Launch) -> bool:
    """Of more than the 8 blocks that every GPU with clusters allows."""
    sides = [side for side in launch.cluster if isinstance(side, int)]
    return len(sides) < len(launch.cluster) or math.prod(sides) > 8
