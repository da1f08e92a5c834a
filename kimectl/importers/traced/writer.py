"""A traced model as a spec: its text, and the values of its weights."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from kimectl.base.dtypes import Array, DType, parse_dtype
from kimectl.base.errors import InputError
from kimectl.base.sizes import evaluate, format_shape, product
from kimectl.base.tensors import Weight
from kimectl.base.text import printable
from kimectl.checkpoints.fitting import fitted_values
from kimectl.importers.traced.dims import read_sizes
from kimectl.importers.traced.graph import Traced, UnsupportedModel, Value
from kimectl.importers.traced.lines import Declared, Lines
from kimectl.importers.traced.names import Names, identifier
from kimectl.importers.traced.passes import run_passes
from kimectl.importers.traced.spelling import number_text
from kimectl.ir import ops
from kimectl.ir.node import Standalone
from kimectl.spec.document import parse_yaml
from kimectl.spec.load import spec_from_dict
from kimectl.spec.model import Spec
from kimectl.spec.names import OUTER_NAME
from kimectl.spec.rows import device_sizes_fault
from kimectl.tensorio.mapped import LazyTensor
from kimectl.tensorio.values import Values, in_memory

_FLOATS = (DType.F16, DType.BF16, DType.F32, DType.F64)
_MANY_LAUNCHES, _COPIED_SHARE = 16, 1 / 4


@dataclass(frozen=True)
class Imported:
    text: str  # the spec, as YAML
    spec: Spec
    tensors: Mapping[str, LazyTensor]  # by the weights' `from:` names, as checkpoints hold them
    inputs: Mapping[str, str]  # for each of the model's names, the plan's, which is nearly always the same
    outputs: Mapping[str, str]
    traced: Traced
    results: Sequence[Value]  # its outputs, after the passes

    def values(self, only: Sequence[Weight] | None = None) -> dict[str, Values]:
        """By the weights' names. They are copies, so later changes to the model do not reach them."""
        weights = self.spec.weights if only is None else only
        return {w.name: in_memory(w, fitted_values(w, self.tensors[w.source])) for w in weights}


def import_model(
    read: Callable[[Mapping[str, object]], Traced],
    dims: Mapping[str, object] | None = None,
    dtype: object = None,
    warn: Callable[[str], None] = lambda message: None,
    batch_invariant: bool = False,
) -> Imported:
    """`read` traces the model with the dims that it is given.

    One size for a dim is one bucket, as for a model's folder. It is a fixed size only where the model needs
    that, as a convolution does of an image's height.
    """
    given = {name: read_sizes(name, sizes) for name, sizes in (dims or {}).items()}
    single = [name for name, sizes in given.items() if isinstance(sizes, int)]

    def traced(fixed: Sequence[str]) -> Traced:
        return read(
            {key: [each] if key in single and key not in fixed else each for key, each in given.items()}
        )

    model = traced(())
    others = [name for name in single if identifier(name) not in model.dims.batches]
    for fixed in dict.fromkeys(map(tuple, filter(None, (others, single)))):
        with suppress(UnsupportedModel):
            return write_spec(model, dtype, warn, batch_invariant=batch_invariant)
        model = traced(fixed)
    return write_spec(model, dtype, warn, batch_invariant=batch_invariant)


def write_spec(
    traced: Traced,
    dtype: object = None,
    warn: Callable[[str], None] = lambda message: None,
    *,
    batch_invariant: bool = False,
    device_sizes: bool | None = None,
) -> Imported:
    """Runs the passes, and raises one `UnsupportedModel` that lists all that a spec cannot do.

    `dtype` replaces the model's own float type. `device_sizes` is set where it gains, unless it is False.
    """
    wanted = None if dtype is None else parse_dtype(getattr(dtype, "__name__", None) or str(dtype))
    if wanted and wanted not in _FLOATS:
        raise InputError(f"a model's dtype is one of {', '.join(map(str, _FLOATS))}, not {wanted}")
    traced.dims.check_given()
    if not traced.inputs or not traced.outputs:
        traced.check()
        raise InputError(f"{_title(traced)} has no tensor as an {'output' if traced.inputs else 'input'}")
    inputs, outputs = _own_names(traced)
    results = run_passes(list(traced.outputs.values()))
    given = {inputs[name]: value for name, value in traced.inputs.items()}
    lines = Lines(traced, given, dict(zip(outputs.values(), results, strict=True)), wanted)
    traced.check()

    outer = {own: name for name, own in inputs.items() if _can_keep(name)}
    outer |= {own: name for name, own in outputs.items() if _can_keep(name) and name not in inputs}
    sources = _sources(lines.weights)
    rows = list(_rows(traced, lines, list(outputs.values()), sources, batch_invariant))
    if renamed := [f"{own}: {_quoted(name)}" for own, name in outer.items() if own != name]:
        rows.append(f"names: {{{', '.join(renamed)}}}")
    spec = _checked(traced, rows)
    inputs, outputs = (
        {name: outer.get(own, own) for name, own in each.items()} for each in (inputs, outputs)
    )
    if device_sizes is False or (_gains_from_device_sizes(spec) and not device_sizes_fault(spec)):
        is_on = device_sizes is not False
        rows.insert(rows.index("inputs:"), f"device_sizes: {str(is_on).lower()}")
        document = {**spec.document, "device_sizes": is_on}
        spec = replace(spec, device_sizes=is_on, whole_model=is_on, document=document)
    if changed := [f"'{printable(a)}' is {b}" for a, b in (*inputs.items(), *outputs.items()) if a != b]:
        warn(f"a plan's names are each used once, with no space and none of $ @ , =, so {', '.join(changed)}")
    tensors = {
        sources[each.name]: _lazy(each.value.args[0] if each.is_moved else each.value, each.stored.load)
        for each in lines.weights
        if each.stored
    }
    return Imported("\n".join([*rows, ""]), spec, tensors, inputs, outputs, traced, results)


def _title(traced: Traced) -> str:
    return printable(traced.title or traced.name)


def _lazy(weight: Value, load: Callable[[], Array]) -> LazyTensor:
    return LazyTensor(tuple(evaluate(size, {}) for size in weight.shape), weight.dtype, load)


def _can_keep(name: str) -> bool:
    """Whether a spec's `names` takes it."""
    return name.isprintable() and bool(OUTER_NAME.fullmatch(name))


def _own_names(traced: Traced) -> tuple[dict[str, str], dict[str, str]]:
    """Names that are identifiers already come first, so that no other takes theirs."""
    names, found = Names(), (dict.fromkeys(traced.inputs, ""), dict.fromkeys(traced.outputs, ""))
    for is_kept in (True, False):
        for table in found:
            table.update({name: names.new(name) for name in table if (identifier(name) == name) is is_kept})
    return found


def _sources(weights: Sequence[Declared]) -> dict[str, str]:
    """The `from:` of each. Braces and stars have a meaning there, so such a weight goes by its own name."""
    found, renamed = {}, dict[str, str]()
    for each in weights:
        assert each.stored
        name = each.stored.name
        is_plain = name.isprintable() and name == name.strip() and not re.search(r"[{}*]|^$", name)
        found[each.name] = name if is_plain else renamed.setdefault(name, each.name)
    return found


def _quoted(text: str) -> str:
    return (
        text
        if re.fullmatch(r"[A-Za-z_][\w.]*", text) and text != "null"
        else json.dumps(text, ensure_ascii=False)
    )


def _ignored(source: str, unused: Sequence[str]) -> list[str]:
    """The unused tensors that a refit would take for a part of this weight's layer."""
    layer, dot, leaf = source.rpartition(".")
    rests = (name.removeprefix(layer + dot) for name in unused if name.startswith(layer + dot))
    if not layer:
        return [rest for rest in rests if rest.startswith(leaf) and rest.isprintable()]
    kept = (rest for rest in rests if "." not in rest or leaf.startswith("weight"))
    return [rest for rest in kept if rest.isprintable() and rest != "num_batches_tracked"]


def _nested(array: Array, dtype: DType) -> str:
    if array.ndim:
        return f"[{', '.join(_nested(array[index, ...], dtype) for index in range(len(array)))}]"
    return number_text(float(array) if dtype.is_float else int(array), dtype is DType.F64).text


def _range_text(low: int, high: int | None) -> str:
    return ", ".join([*([f"min: {low}"] if low > 1 else []), *([f"max: {high}"] if high else [])])


def _rows(
    traced: Traced, lines: Lines, outputs: Sequence[str], sources: Mapping[str, str], batch_invariant: bool
) -> Iterator[str]:
    dtype = lines.precision.dtype

    def declaration(each: Declared, *more: str) -> str:
        fields = [*([f"dtype: {each.dtype}"] if each.dtype is not dtype else []), *filter(None, more)]
        shape = format_shape(each.value.shape)
        return (
            f"  {each.name}: {{shape: {shape}, {', '.join(fields)}}}" if fields else f"  {each.name}: {shape}"
        )

    yield f"# {_title(traced)}"
    yield f"name: {_quoted(printable(traced.name).strip()[:100] or 'model')}"
    yield f"dtype: {dtype}"
    if batch_invariant:
        yield "batch_invariant: true"
    used = {size for each in lines.inputs for size in each.value.shape}
    if buckets := {name: sizes for name, sizes in traced.dims.buckets.items() if name in used}:
        yield "dims:"
        yield from (f"  {name}: {sizes}" for name, sizes in buckets.items())
    if ranges := {name: text for name in buckets if (text := _range_text(*traced.dims.ranges[name]))}:
        yield "ranges:"
        yield from (f"  {name}: {{{text}}}" for name, text in ranges.items())
    yield "inputs:"
    yield from (declaration(each, "layout: nchw" if each.is_moved else "") for each in lines.inputs)
    if lines.constants:
        yield "constants:"
    for each in lines.constants:
        assert each.array is not None
        yield f"  {each.name}: {{values: {_nested(each.array, each.dtype)}, dtype: {each.dtype}}}"
    if lines.weights:
        yield "weights:"
    read = {each.stored.name for each in lines.weights if each.stored}
    unused, layers = [name for name in dict.fromkeys(traced.checkpoint) if name not in read], set[object]()
    for each in lines.weights:
        source = sources[each.name]
        ignored = [] if (key := tuple(_ignored(source, unused)), source.rpartition(".")[0]) in layers else key
        layers.add((key, source.rpartition(".")[0]))
        yield declaration(
            each,
            f"from: {_quoted(source)}" if source != each.name else "",
            "transpose: true" if each.is_moved else "",
            f"ignore: [{', '.join(map(_quoted, ignored))}]" if ignored else "",
        )
    yield "ops:"
    yield from (f"  {each.name}: {each.text}    # {format_shape(each.value.shape)}" for each in lines.lines)
    yield f"outputs: [{', '.join(outputs)}]"


def _checked(traced: Traced, rows: Sequence[str]) -> Spec:
    try:
        document = parse_yaml("\n".join(rows).encode(), "spec")
        assert isinstance(document, dict)
        return spec_from_dict(document)
    except InputError as error:
        raise InputError(f"{_title(traced)}, as a {error}") from None


def _gains_from_device_sizes(spec: Spec) -> bool:
    """Whether it has many launches to bind, and little to copy."""
    kinds = ops.Product | ops.RowOp | Standalone
    heavy = [node for line in spec.lines for node in line.value.walk() if isinstance(node.op, kinds)]
    dims = spec.buckets[-1]
    copied = sum(each.bytes(dims) for each in (*spec.inputs, *spec.outputs))
    computed = sum(evaluate(product((*node.shape, spec.dtype.bytes)), dims) for node in heavy)
    return len(heavy) >= _MANY_LAUNCHES and copied <= _COPIED_SHARE * computed
