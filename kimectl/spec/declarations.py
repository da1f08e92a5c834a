"""The dims and tensors that a spec declares."""

import itertools
import keyword
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from kimectl.base.dtypes import DType
from kimectl.base.errors import suggest
from kimectl.base.sizes import Shape, format_shape, resolve
from kimectl.base.tensors import (
    FORMS,
    INDEX,
    LOSSLESS,
    PLACEHOLDER,
    Quantization,
    Tensor,
    Weight,
    default_group,
)
from kimectl.ir import ops
from kimectl.ir.evaluation import round_to
from kimectl.ir.node import Node
from kimectl.ir.node import tensor as leaf
from kimectl.ir.operand import Operand
from kimectl.spec import limits
from kimectl.spec.arithmetic import Names, read_integer, read_size
from kimectl.spec.entry import Entry
from kimectl.spec.syntax import quote

TENSOR_KEYS = ("shape", "dtype")
INPUT_KEYS = (*TENSOR_KEYS, "layout")
WEIGHT_KEYS = (*TENSOR_KEYS, "from", "transpose", "quantize", "group", "ignore", "same_as")
CONSTANT_KEYS = ("values", "dtype")
_TRUTHS = {"false": "0", "true": "1"}
CHANNELS_FIRST = ("nchw", "ncw", "ncdhw", "channels_first")
LAYOUTS = ("nhwc", "nwc", "ndhwc", "channels_last", *CHANNELS_FIRST)


@dataclass(frozen=True)
class Dims:
    fixed: Mapping[str, int]
    bucketed: Mapping[str, tuple[int, ...]]
    names: Names  # all kinds, as arithmetic sees them
    loaded: Mapping[str, int] = field(default_factory=dict)  # sized at load, with their defaults

    @property
    def buckets(self) -> list[dict[str, int]]:
        return [
            dict(zip(self.bucketed, sizes, strict=True))
            for sizes in itertools.product(*self.bucketed.values())
        ]

    def with_fixed(self, name: str, size: int) -> "Dims":
        return replace(self, fixed={**self.fixed, name: size}, names={**self.names, name: size})


def read_dims(section: Entry) -> Dims:
    """A dim's size may be arithmetic on the fixed dims above it."""
    fixed: dict[str, int] = {}
    bucketed: dict[str, tuple[int, ...]] = {}
    names: dict[str, int | str] = {}
    buckets = 1
    for name, entry in section.named().items():
        if not isinstance(entry.value, list):
            names[name] = fixed[name] = read_integer(entry, names, 0, limits.SIZE)
            continue
        if not entry.value:
            raise entry.error(f"the dim '{name}' lists no sizes")
        buckets *= len(entry.value)
        if buckets > limits.BUCKETS:
            raise entry.error(f"the dims make {buckets} buckets, past the limit of {limits.BUCKETS}")
        bucketed[name] = tuple(sorted({read_integer(item, names, 1, limits.SIZE) for item in entry.value}))
        names[name] = name
    return Dims(fixed, bucketed, names)


def stored_dims(section: Entry, dims: Dims, weights: Entry, axes: Iterable[str]) -> dict[str, object]:
    """The dims as a plan keeps them: as numbers, but as written where they follow a dim of a `from` name.

    A refit may set such a dim, and must see what else depends on it. The same goes for the first `axes` of
    state, which are sized at load only if nothing does.
    """
    mappings = (entry.value for entry in weights.mapping().values() if isinstance(entry.value, dict))
    names = (str(fields["from"].value) for fields in mappings if "from" in fields)
    choosing = {dim.strip() for name in names for dim in PLACEHOLDER.findall(name)} | set(axes)
    stored: dict[str, object] = {}
    for name, entry in section.mapping().items():
        if name in dims.bucketed:
            stored[name] = list(dims.bucketed[name])
        elif choosing.intersection(re.findall(r"\w+", str(entry.value))):
            stored[name] = entry.value
            choosing.add(name)
        else:
            stored[name] = dims.loaded.get(name) or dims.fixed[name]
    return stored


def check_usable(entry: Entry, name: str) -> str:
    """`name`, if a line could refer to it."""
    if keyword.iskeyword(entry.check_name(name)):
        raise entry.error(f"'{name}' is a reserved word in expressions; choose another name")
    return name


def check_rows(entry: Entry, shape: Shape, dims: Dims) -> None:
    largest = {name: sizes[-1] for name, sizes in dims.bucketed.items()} | dict(dims.loaded)
    if (columns := max(resolve(shape[-1:], largest), default=1)) > limits.SIZE:
        raise entry.error(
            f"the last axis of {format_shape(shape)} has {columns} elements, past the limit of {limits.SIZE}"
        )
    if (rows := math.prod(resolve(shape[:-1], largest))) > limits.SIZE:
        raise entry.error(
            f"the leading axes of {format_shape(shape)} make {rows} rows, past the limit of {limits.SIZE}"
        )


def read_tensor(entry: Entry, dims: Dims, dtype: DType, *other_keys: str) -> Tensor:
    return _tensor(entry.key, _fields(entry, (*TENSOR_KEYS, *other_keys)), dims, dtype)


def read_state(entry: Entry, dims: Dims, dtype: DType) -> Tensor:
    tensor = read_tensor(entry, dims, dtype)
    if dim := next((extent for extent in tensor.shape if extent in dims.bucketed), None):
        raise entry.error(
            f"the state '{tensor.name}' outlasts a call, so it cannot have the bucketed '{dim}'"
        )
    return tensor


def read_input(entry: Entry, dims: Dims, dtype: DType) -> tuple[Tensor, Node]:
    """The input as callers give it, and as lines see it."""
    fields = _fields(entry, INPUT_KEYS)
    tensor, layout = _tensor(entry.key, fields, dims, dtype), fields["layout"]
    node = leaf(Operand(tensor.name, tensor.shape, tensor.dtype, "input"))
    if layout.value is None:
        return tensor, node
    if (word := layout.text("a layout").lower()) not in LAYOUTS:
        raise layout.expected(f"one of {', '.join(LAYOUTS)}")
    if word not in CHANNELS_FIRST:
        return tensor, node
    if len(tensor.shape) < 3:
        raise layout.error(
            f"`layout: {word}` needs three axes or more, but '{tensor.name}' is {format_shape(tensor.shape)}"
        )
    return tensor, ops.CHANNELS_LAST.apply(node)


def read_weight(entry: Entry, dims: Dims, dtype: DType) -> Weight:
    fields = _fields(entry, WEIGHT_KEYS)
    tensor = _tensor(entry.key, fields, dims, dtype)
    for extent in tensor.shape:
        if isinstance(extent, str):
            raise entry.error(f"the weight '{tensor.name}' needs a fixed shape, but '{extent}' is bucketed")
    transpose = fields["transpose"].boolean()
    if transpose and len(tensor.shape) != 2:
        raise fields["transpose"].error(
            f"`transpose` needs two axes, but '{tensor.name}' is {format_shape(tensor.shape)}"
        )
    source = tensor.name if fields["from"].value is None else _checkpoint_name(fields["from"], dims)
    if INDEX in source and (transpose or len(tensor.shape) < 2):
        raise fields["from"].error(
            f"a * in `from` stacks tensors along a first axis, so '{tensor.name}' needs two axes or more, and"
            " no `transpose`"
        )
    ignore = tuple(item.label("a tensor's name in its layer, or a glob") for item in fields["ignore"].items())
    weight = Weight(tensor.name, resolve(tensor.shape, {}), tensor.dtype, source, transpose, ignore=ignore)
    return _quantized(weight, fields["quantize"], fields["group"], dims)


def read_constant(entry: Entry) -> Node:
    """Nested lists of numbers: i32 if all are written whole, and otherwise f32."""
    if not isinstance(entry.value, dict):
        entry = Entry({"values": entry}, entry.key, entry.place)
    fields = entry.fields(CONSTANT_KEYS, required=["values"])
    shape, level = list[int](), [fields["values"]]
    while isinstance(level[0].value, list):
        shape.append(len(level[0].value))
        for each in level:
            if not isinstance(each.value, list) or len(each.value) != shape[-1] or not each.value:
                raise each.error(f"the lists of '{entry.key}' must be of one length, and not empty")
        level = [item for each in level for item in each.items()]
    if len(shape) > limits.AXES:
        raise entry.error(f"'{entry.key}' has {len(shape)} axes, past the limit of {limits.AXES}")
    texts = [each.text("a number").lower().replace(".inf", "inf") for each in level]
    whole = all(re.fullmatch(r"[-+]?[\d_]+", text) for text in texts)
    truths = set(texts) <= _TRUTHS.keys()
    dtype = fields["dtype"].dtype(default=DType.BOOL if truths else DType.I32 if whole else DType.F32)
    given = np.array([_number(each, text) for each, text in zip(level, texts, strict=True)])
    values = round_to(given, dtype).astype(np.float64)
    lost = np.isfinite(given) & (np.abs(given) > dtype.largest) if dtype.is_float else values != given
    if (lost := lost | (np.isinf(given) & np.isfinite(values))).any():
        raise level[lost.argmax()].error(
            f"{texts[lost.argmax()]} does not fit {dtype}, the dtype of '{entry.key}'"
        )
    return Node(ops.CONSTANT, (), tuple(shape), dtype, options=tuple(values.tolist()))


def _number(entry: Entry, text: str) -> float:
    with suppress(ValueError):
        if not math.isnan(value := float(_TRUTHS.get(text, text))):
            return value
    raise entry.expected("a number")


def _quantized(weight: Weight, quantize: Entry, group: Entry, dims: Dims) -> Weight:
    if quantize.value is None:
        if group.value is not None:
            raise group.error(f"'{weight.name}' has a `group` but no `quantize`")
        return weight
    if (scheme := quantize.text("a scheme").lower()) not in FORMS:
        raise quantize.expected(f"one of {', '.join(FORMS)}")
    if scheme == LOSSLESS.scheme:
        if group.value is not None:
            raise group.error(f"'{weight.name}' is lossless, and so takes no `group`")
        weight = replace(weight, lossless=True)
    else:
        size = default_group(scheme, weight.columns)
        if group.value is not None:
            size = read_integer(group, dims.names, 1, limits.SIZE)
        weight = replace(weight, quantization=Quantization(scheme, size))
    if fault := weight.quantization_fault:
        raise quantize.error(f"'{weight.name}': {fault}")
    return weight


def _fields(entry: Entry, keys: tuple[str, ...]) -> dict[str, Entry]:
    """A bare shape is short for `{shape: ...}`."""
    if isinstance(entry.value, list):
        entry = Entry({"shape": entry}, entry.key, entry.place)
    if not isinstance(entry.value, dict):
        raise entry.expected("a shape such as [tokens, 4096], or {shape: [...], dtype: ...}")
    return entry.fields(keys, required=["shape"])


def _tensor(name: str, fields: Mapping[str, Entry], dims: Dims, dtype: DType) -> Tensor:
    axes = fields["shape"]
    if not isinstance(axes.value, list):
        raise axes.expected("a list such as [tokens, 4096]")
    if len(axes.value) > limits.AXES:
        raise axes.error(f"'{name}' has {len(axes.value)} axes, past the limit of {limits.AXES}")
    shape = tuple(_extent(name, axis, dims) for axis in axes.value)
    check_rows(axes, shape, dims)
    return Tensor(name, shape, fields["dtype"].dtype(default=dtype))


def _extent(name: str, axis: Entry, dims: Dims) -> int | str:
    size = read_size(axis, dims.names)
    written = quote(str(axis.value))
    if isinstance(size, tuple):
        raise axis.error(f"{written} does arithmetic on a bucketed dim, which must stand alone in a shape")
    if isinstance(size, int) and not 1 <= size <= limits.SIZE:
        raise axis.error(f"the axis {written} of '{name}' has size {size}; sizes are 1 to {limits.SIZE}")
    return size


def _checkpoint_name(entry: Entry, dims: Dims) -> str:
    def size(placeholder: re.Match[str]) -> str:
        name = placeholder[1].strip()
        if name not in dims.fixed:
            raise entry.error(f"`from` uses {{{name}}}, which is no fixed dim{suggest(name, dims.fixed)}")
        return str(dims.fixed[name])

    source = PLACEHOLDER.sub(size, entry.label("a name in a checkpoint"))
    if "{" in source or "}" in source:
        raise entry.error(f"`from` has an unmatched brace in {quote(source)}")
    return source
