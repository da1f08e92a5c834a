"""Whether another ONNX file is the model that a plan came from, so that it may refit the plan.

Exporters spell one model in different nodes, and the passes give most spellings one form. So a plan remembers
the graph after the passes, and the other file is imported and compared with that, step by step.
"""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from kimectl.base.dtypes import Array, DType
from kimectl.base.errors import InputError
from kimectl.base.sizes import Size, canonical, format_shape, substitute
from kimectl.checkpoints.onnx.record import Computation, OnnxWeights, Step, compared_name
from kimectl.importers.onnx.reader import read_with_axes
from kimectl.importers.traced.graph import Traced, Value, in_order
from kimectl.importers.traced.passes import run_passes
from kimectl.importers.traced.rewriting import uncast

_COMMUTATIVE = ("add", "mul", "maximum", "minimum", "equal", "not_equal", "both", "either")
_ROUNDED = (DType.F32, DType.F16, DType.BF16)
_LEAST_ERROR = 1e-6  # of a number that an exporter has worked out in f32


def computation_of(traced: Traced, results: Sequence[Value]) -> Computation:
    return _described(traced, results)[0]


def _described(traced: Traced, results: Sequence[Value]) -> tuple[Computation, list[Value]]:
    """With the value of each step. Casts between floats are left out, so that an export in f16 fits too."""
    values = [each for each in in_order([*traced.inputs.values(), *results]) if uncast(each) is each]
    places = {value: index for index, value in enumerate(values)}
    inputs = {name: places[value] for name, value in traced.inputs.items()}
    outputs = {name: places[uncast(value)] for name, value in zip(traced.outputs, results, strict=True)}
    buckets = {name: tuple(sizes) for name, sizes in traced.dims.buckets.items()}
    depths: dict[Value, int] = {}
    for value in values:
        depths[value] = 1 + max((depths[uncast(each)] for each in value.args), default=0)
    steps = tuple(_step(each, places, depths) for each in values)
    return Computation(steps, inputs, outputs, buckets), values


def _step(value: Value, places: Mapping[Value, int], depths: Mapping[Value, int]) -> Step:
    args, options = list(map(uncast, value.args)), dict(value.options)
    if value.op in _COMMUTATIVE:  # exporters differ in the order
        args.sort(key=lambda each: (depths[each], each.op))
    is_float = value.dtype.is_float and not value.dtype.is_fp8
    name, sizes, numbers, hashes = options.pop("name", ""), [*value.shape], {}, dict[str, str]()
    if value.op == "slice":
        sizes += [size for part in options.pop("parts") for size in part]
    elif value.op == "number" and not isinstance(options["value"], float):
        sizes.append(_plain(options.pop("value")))
    elif value.op == "constant":
        array = value.graph.leaves[value]
        assert isinstance(array, np.ndarray)
        del options["key"]
        if array.dtype == object:
            sizes += map(_plain, array.flat)
        else:
            types = (value.dtype, *_ROUNDED) if is_float else (value.dtype,)
            hashes = {str(each): _hash(array, each) for each in types if each.bytes <= value.dtype.bytes}
    for key in sorted(options):
        if isinstance(options[key], float):
            numbers[key] = float(options.pop(key))
    words = [*value.keywords, *(f"{key}={each}" for key, each in sorted(options.items()))]
    return Step(
        op=f"{value.op}({', '.join(words)})" if words else value.op,
        dtype=value.dtype,
        args=tuple(places[each] for each in args),
        sizes=tuple(sizes),
        name=name,
        numbers=numbers or None,
        hashes=hashes or None,
    )


def _plain(size: Any) -> Size:
    return size if isinstance(size, str | tuple) else int(size)


def _hash(array: Array, dtype: DType) -> str:
    with np.errstate(over="ignore"):
        return hashlib.sha256(array.astype(dtype.numpy).tobytes()).hexdigest()[:12]


def check_same_model(model: OnnxWeights, assets: Mapping[str, bytes]) -> None:
    record = model.record_in(assets)
    if not (doubt := model.doubt(record)):
        return
    model.tensors(assets)  # whose errors say more, where the weights differ too
    if record.computation is None:
        raise model.error(f"{doubt}, and the plan does not record enough to compare the two")
    try:
        difference = _Comparison(model, record.computation, model.plan_names(record)).difference()
    except LookupError:
        raise model.damaged() from None
    if difference:
        raise model.error(f"{doubt}, and {difference}")


def _paired(ours: Sequence[str], theirs: Sequence[str]) -> dict[str, str]:
    """The plan's name for each of the file's: the same if it has them all, or else the one in its place."""
    return dict(zip(theirs, theirs if set(ours) == set(theirs) else ours, strict=False))


class _Comparison:
    def __init__(self, model: OnnxWeights, plan: Computation, weights: Mapping[str, set[str]]) -> None:
        self._model, self._plan, self._weights = model, plan, weights
        self._inputs = _paired(list(plan.inputs), [str(each.name) for each in model.walk.inputs])
        self._fixed: dict[str, int] = {}  # the plan's dims for which the file has one size

    def difference(self) -> str:
        """The first that is found, which is the nearest to the inputs. Empty if there is none."""
        if (traced := self._traced()) is None:
            return "its inputs are not the plan's"
        try:
            results = run_passes(list(traced.outputs.values()))
            traced.check()
        except InputError:
            return "kimectl cannot import it at the plan's sizes to compare the two"
        if len(traced.outputs) != len(self._plan.outputs):
            return "its outputs are not the plan's"
        file, values = _described(traced, results)
        names = _paired(list(self._plan.outputs), list(file.outputs))
        pairs = [(self._plan.outputs[names[name]], place) for name, place in file.outputs.items()]
        if not (found := min(self._mismatches(file, pairs), default=None)):
            return ""
        place, cause = found
        readers = (each for each in values[place + 1 :] if values[place] in map(uncast, each.args))
        value = values[place] if values[place].args else next(readers, values[place])
        return f"at {value.origin.place or 'an output'} {cause}"

    def _traced(self) -> Traced | None:
        """With the plan's dims and buckets, on which the passes may depend."""
        if len(self._model.walk.inputs) != len(self._plan.inputs):
            return None
        axes, dims = {}, dict[str, object]()
        for value in self._model.walk.inputs:
            wanted = self._plan.steps[self._plan.inputs[self._inputs[str(value.name)]]].sizes
            if value.shape is None or len(value.shape) != len(wanted):
                return None
            for axis, (own, size) in enumerate(zip(value.shape, wanted, strict=True)):
                if not (isinstance(own, int) and own >= 0):
                    axes[value, axis] = name = size if isinstance(size, str) else f"fixed_at_{size}"
                    dims[name] = self._plan.buckets[size] if isinstance(size, str) else size
                elif isinstance(size, str):
                    self._fixed[size] = own
                elif own != size:
                    return None
        dims |= {name: size for name, size in self._fixed.items() if name in dims}
        return read_with_axes(self._model, dims, axes)

    def _mismatches(self, file: Computation, pending: list[tuple[int, int]]) -> Iterator[tuple[int, str]]:
        """Steps are paired from the outputs back, so one graph may share what the other repeats."""
        seen = set(pending)
        while pending:
            first, second = pending.pop()
            ours, theirs = self._plan.steps[first], file.steps[second]
            if cause := self._cause(ours, theirs):
                yield second, cause
            if ours.op == theirs.op:
                pairs = set(zip(ours.args, theirs.args, strict=False)) - seen
                seen |= pairs
                pending += pairs

    def _cause(self, ours: Step, theirs: Step) -> str:
        if (ours.op, len(ours.args)) != (theirs.op, len(theirs.args)):
            return f"it has {theirs.op} where the plan has {ours.op}"
        types = ours.dtype, theirs.dtype
        if ours.dtype is not theirs.dtype and not all(each.is_float and not each.is_fp8 for each in types):
            return f"it has {theirs.dtype} where the plan has {ours.dtype}"
        if ours.op == "weight" and compared_name(ours.name) not in self._weights[theirs.name]:
            return f"it reads '{theirs.name}' where the plan reads '{ours.name}'"
        if ours.op == "input" and ours.name != self._inputs[theirs.name]:
            return f"it reads '{theirs.name}' where the plan reads '{ours.name}'"
        sizes = [canonical(substitute(each, self._fixed)) for each in ours.sizes]
        if sizes != list(map(canonical, theirs.sizes)):
            return f"its {ours.op} has {format_shape(theirs.sizes)} where the plan has {format_shape(sizes)}"
        coarser = max(types, key=lambda each: each.roundoff if each.is_float else 0)
        error = max(_LEAST_ERROR, 0 if ours.dtype is theirs.dtype else 2 * coarser.roundoff)
        wanted, found = ours.numbers or {}, theirs.numbers or {}
        for key in {**wanted, **found}:
            if not math.isclose(wanted.get(key, math.nan), found.get(key, math.nan), rel_tol=error):
                given, held = (
                    f"{each[key]:.7g}" if key in each else "the default" for each in (found, wanted)
                )
                return f"the {key} of its {ours.op.partition('(')[0]} is {given} where the plan has {held}"
        if (ours.hashes or {}).get(str(coarser)) != (theirs.hashes or {}).get(str(coarser)):
            return "a constant has other values than the plan's"
        return ""
