"""An attention task as all its kernels see it, and the part of a source that they share."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from kimectl.base.dtypes import DType
from kimectl.base.sizes import Size, combine, divisor, fixed, product, round_up
from kimectl.families.codegen.source import KernelSource, pointer
from kimectl.families.task import Task
from kimectl.ir import ops
from kimectl.ir.operand import ALIGNMENT, Operand
from kimectl.plan import wire
from kimectl.plan.launch import Pointer

RESERVED_BYTES = 1024  # of shared memory: the driver's, in each block
# Longer than any sequence, and safe to add to a position in an i32.
_ENDLESS = 1 << 30


def add_pages(code: KernelSource, cache: Operand, table: Operand) -> str:
    """The `Pages` of kernels/attention/pages.cuh."""
    address = code.parameter("const i32*", pointer(table))
    return f"Pages{{{address}, {code.integer(table.shape[1])}, {code.integer(cache.shape[0])}}}"


def _strides(operand: Operand) -> tuple[Size, ...]:
    """Of an operand that is broadcast to four axes."""
    own = zip(operand.shape, operand.element_strides, strict=True)
    return (0, 0, 0, 0, *(0 if extent == 1 else stride for extent, stride in own))[-4:]


def head_alignment(operand: Operand) -> int:
    """A number of elements, at most 8, that divides the start and the length of each head's row."""
    return math.gcd(divisor(operand.shape[-1], operand.offset, *_strides(operand)[:3]), ALIGNMENT)


def add_strided(code: KernelSource, operand: Operand, heads_first: bool = False) -> str:
    """The `Strided` of kernels/attention/pages.cuh. A bias and a mask have their heads before their rows."""
    batch, second, third, column = _strides(operand)
    strides = (batch, second, third, column) if heads_first else (batch, third, second, column)
    ctype = DType.U8 if operand.dtype is DType.BOOL else operand.dtype
    numbers = (str(each) if isinstance(each, int) else code.integer(each, "i64") for each in strides)
    data = code.parameter(f"const {ctype}*", pointer(operand))
    return f"Strided<{ctype}>{{{data}, {', '.join(numbers)}}}"


@dataclass(frozen=True)
class Attention:
    task: Task
    operands: Mapping[str, Operand]
    options: ops.AttentionOptions
    group: int = 1  # so many neighbouring heads of q count as one

    @staticmethod
    def of(task: Task) -> "Attention":
        """An argument that the launch computes stands for its first operand. A cache's halves are k and v."""
        node = task.value
        operands = {name: each.operands[0] for name, each in ops.attention_operands(node).items()}
        if cache := operands.get("cache"):
            (pages, _, *page), (page_stride, half, *strides) = cache.shape, cache.element_strides
            keys = replace(cache, shape=(pages, *page), layout="view", strides=(page_stride, *strides))
            operands |= {"k": keys, "v": replace(keys, offset=half)}
        return Attention(task, operands, node.options)

    @property
    def page(self) -> int:
        """The tokens of a page, or 0 without a cache."""
        return fixed(self.operands["cache"].shape[2]) if "cache" in self.operands else 0

    @property
    def packed(self) -> bool:
        return "ends" in self.operands

    @property
    def sequences(self) -> Size:
        return self.operands["ends" if self.packed else "q"].shape[0]

    @property
    def queries(self) -> Size:
        """Of each sequence, or of all that are packed."""
        return self.operands["q"].shape[-3]

    @property
    def keys(self) -> Size:
        """With a cache, the most that one sequence can have."""
        if self.page:
            return combine("min", combine("*", self.operands["page_table"].shape[1], self.page), _ENDLESS)
        return self.operands["k"].shape[-3]

    @property
    def heads(self) -> int:
        return fixed(self.operands["q"].shape[-2]) // self.group

    @property
    def kv_heads(self) -> int:
        return fixed(self.operands["k"].shape[-2])

    @property
    def size(self) -> int:
        return fixed(self.operands["q"].shape[-1])

    @property
    def padded_size(self) -> int:
        return round_up(self.size, 32)

    @property
    def element(self) -> DType:
        return self.operands["q"].dtype

    @property
    def reads_extras(self) -> bool:
        """Whether each score needs a load."""
        return "bias" in self.operands or "mask" in self.operands

    def strides(self, name: str) -> tuple[Size, ...]:
        return _strides(self.operands[name])

    def alignment(self, names: str) -> int:
        return math.gcd(*(head_alignment(self.operands[name]) for name in names))

    @property
    def suits_tensor_cores(self) -> bool:
        dtypes = {self.operands[name].dtype for name in "qkv"}
        halves = dtypes in ({DType.F16}, {DType.BF16})
        return halves and self.task.real is DType.F32 and self.alignment("qkv") == ALIGNMENT

    def tiles(self, rows: int) -> Size:
        """How many there are of so many queries, or for packed sequences how many there can be."""
        whole = combine("cdiv", self.queries, rows)
        if not self.packed:
            return product((self.sequences, whole, self.heads))
        return combine("*", combine("min", combine("+", whole, self.sequences), self.queries), self.heads)

    def source(
        self, family: str, header: str, tile_rows: int, tile_keys: int, band: int, paired: bool = False
    ) -> KernelSource:
        options, bias = self.options, self.operands.get("bias")
        left, right = (-1 if each is None else min(each, _ENDLESS) for each in (options.left, options.right))
        return KernelSource(
            family,
            header,
            Real=self.task.real,
            Element=self.element,
            Bias=bias.dtype if bias else DType.F32,
            Output=self.task.output.dtype,
            HEADS=self.heads,
            KV_HEADS=self.kv_heads,
            SIZE=self.size,
            PADDED_SIZE=self.padded_size,
            SCALE=float(options.scale),
            SOFTCAP=float(options.softcap or 0),
            LEFT=left,
            RIGHT=right,
            PACKED=self.packed,
            PAGE=self.page,
            BIASED=bias is not None,
            MASKED="mask" in self.operands,
            TILE_ROWS=tile_rows,
            TILE_KEYS=tile_keys,
            BAND=band,
            PAIRED=paired,
        )

    def strided(self, code: KernelSource, name: str) -> str:
        operand = self.operands.get(name)
        return add_strided(code, operand, heads_first=name in ("bias", "mask")) if operand else "{}"

    def call(self, code: KernelSource, tensors: list[str]) -> str:
        """Of the kernel's `attend`, given its q, k and v."""
        biased = self.packed and "bias" in self.operands
        longest = fixed(self.operands["bias"].shape[-1]) if biased else _ENDLESS
        sequences = [code.live(self.task, size) for size in (self.sequences, self.queries, self.keys)]
        sequences.append(str(longest))
        if self.packed:
            given = self.operands
            ends = [given["ends"], given.get("lengths") or given.get("key_ends", given["ends"])]
            addresses = {each: code.parameter("const i32*", pointer(each)) for each in dict.fromkeys(ends)}
            sequences += [code.integer(self.sequences), *(addresses[each] for each in ends)]
            table = [given["page_table"]] if self.page else []
            sequences += [code.faults(), self._settled(code, ends + table)]
            sequences += [add_pages(code, given["cache"], each) for each in table]
        scoring = f"Scoring{{{self.strided(code, 'bias')}, {self.strided(code, 'mask')}, {longest}}}"
        output = code.parameter("Output*", pointer(self.task.output))
        return f"attend({', '.join(tensors)}, Sequences{{{', '.join(sequences)}}}, {scoring}, {output})"

    def _settled(self, code: KernelSource, ends: list[Operand]) -> str:
        """A call that gives its true sizes has completed its inputs before its first launch."""
        if not self.task.device_dims or any(each.role != "input" for each in ends):
            return "false"
        return f"{code.parameter('const i32*', Pointer(wire.SIZES))} != nullptr"
