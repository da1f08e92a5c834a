"""Running a plan file once, and checking the result against NumPy or against outputs from elsewhere."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from kimectl.base.dtypes import Array
from kimectl.base.errors import InputError, suggest
from kimectl.base.files import StrPath
from kimectl.base.sizes import format_shape
from kimectl.checkpoints.loading import host_values
from kimectl.ir.evaluation import run_graph
from kimectl.plan.file import read_plan
from kimectl.plan.model import Plan
from kimectl.runtime.call import find_bucket
from kimectl.runtime.core.device import find_gpu
from kimectl.runtime.cpu_plan import CpuPlan
from kimectl.runtime.loading import load
from kimectl.spec.check import check_spec
from kimectl.tensorio.safetensors import read_tensors
from kimectl.tensorio.values import in_memory
from kimectl.verify.host_check import Arrays, Findings, HostCall, HostCheck
from kimectl.verify.inner_lines import LineValue, line_values
from kimectl.verify.samples import distributions, random_array
from kimectl.verify.tolerance import compare_arrays


@dataclass(frozen=True)
class Run:
    device: str
    random_weights: bool
    outputs: Mapping[str, Array]
    lines: Mapping[str, LineValue]  # the inner ones that were asked for or expected
    checked: Findings | None  # beside the reference
    expected: Findings | None  # beside the given outputs
    plan: Plan  # with the weights that it ran on


def with_random_weights(plan: Plan) -> Plan:
    """The plan with seeded values for the weights that it lacks."""
    spread = distributions(check_spec(plan.spec, plan.name))
    values = dict(plan.values)
    for weight in plan.weights:
        if weight.name not in values:
            drawn = host_values(
                replace(weight, transpose=False), random_array(weight, spread[weight.name], {})
            )
            values[weight.name] = in_memory(weight, drawn) if weight.quantization else drawn
    return replace(plan, values=values)


def random_inputs(plan: Plan, sizes: Mapping[str, int], seed: int = 0) -> dict[str, Array]:
    """A dim that `sizes` leaves out has its smallest bucket's size or, if it is the state's, its default."""
    buckets = plan.programs[0].buckets
    find_bucket(buckets, {name: size for name, size in sizes.items() if name not in plan.state_dims})
    spread = distributions(check_spec(plan.spec, plan.name))
    dims = {**buckets[0].dims, **plan.state_dims, **sizes}
    return {tensor.name: random_array(tensor, spread[tensor.name], dims, seed) for tensor in plan.inputs}


def run_once(
    path: StrPath,
    inputs: StrPath | None,
    device: str,
    sizes: Mapping[str, int],
    *,
    lines: Collection[str] = (),
    check: bool = False,
    expect: StrPath | None = None,
    tolerance: float | None = None,
    document: Mapping[str, Any] | None = None,
) -> Run:
    """`lines` are checked names. `tolerance` replaces the error that is allowed beside the file `expect`.

    `document` is the spec from which the file has just been built. Only with it can a Python reference run.
    """
    stored = read_plan(path)
    stored = replace(stored, spec=document or stored.spec)
    if stored.missing and (expect or not check):
        advice = "" if expect else ", or run it on random ones with --check"
        raise InputError(
            f"{path} is stripped: it has no values for {', '.join(stored.missing)}; add them with "
            f"`kimectl refit`{advice}"
        )
    find_bucket(stored.programs[0].buckets, sizes)
    spec = check_spec(stored.spec, stored.name)
    if check:
        spec.require_references()
    arrays = random_inputs(stored, sizes) if inputs is None else read_tensors(inputs)
    given = read_tensors(expect) if expect else {}
    plan = with_random_weights(stored)
    from_spec = document and device == "cpu"
    with (
        CpuPlan(plan, partial(run_graph, spec.graph), plan.state_dims)
        if from_spec
        else load(plan, device) as loaded
    ):
        try:
            result = loaded(arrays)
        except InputError as error:
            raise InputError(f"{inputs or path}: {error}") from None
    outputs = result if isinstance(result, dict) else {plan.outputs[0].name: result}

    gpu = None if loaded.device == "cpu" else find_gpu(loaded.device)
    names = [line.name for line in spec.graph.definitions]
    wanted = _named(expect, given, list(outputs), names) if expect else {}
    inner = {*lines, *wanted} - outputs.keys()
    values = line_values(HostCall(plan, arrays), inner, gpu) if inner else {}

    checked = expected = None
    if check and gpu:
        checked = HostCheck(plan, arrays).verify(outputs, gpu)
    elif check:  # the outputs are the reference's own, and can only be not finite
        checked = Findings({name: compare_arrays(array, array, 0) for name, array in outputs.items()})
    if expect:
        ours = {name: value.array for name, value in values.items()} | outputs
        _check_shapes(expect, wanted, ours)
        expected = _compared(HostCheck(plan, arrays, wanted), ours, wanted, tolerance)
    return Run(loaded.device, bool(stored.missing), outputs, values, checked, expected, plan)


def _named(path: StrPath, given: Arrays, outputs: Sequence[str], lines: Sequence[str]) -> dict[str, Array]:
    """The expected values, in the spec's order. A lone tensor that is no line stands for the only output."""
    if not given:
        raise InputError(f"{path} holds no tensor")
    unknown = [name for name in given if name not in lines]
    if unknown and len(given) == len(outputs) == 1:
        return {outputs[0]: given[unknown[0]]}
    if unknown:
        raise InputError(f"{path}: the plan has no output or line '{unknown[0]}'{suggest(unknown[0], lines)}")
    return {name: given[name] for name in lines if name in given}


def _check_shapes(path: StrPath, wanted: Arrays, ours: Arrays) -> None:
    for name, array in wanted.items():
        if array.shape != ours[name].shape:
            raise InputError(
                f"{path}: '{name}' has shape {format_shape(array.shape)}, but the plan gave "
                f"{format_shape(ours[name].shape)}"
            )


def _compared(check: HostCheck, ours: Arrays, wanted: Arrays, tolerance: float | None) -> Findings:
    """Where inner lines are given, only the first that differs is blamed, since the later ones follow it."""
    if tolerance is None:
        found = check.expect(ours, wanted).outputs
    else:
        found = {name: check.compare_within(name, ours[name], wanted[name], tolerance) for name in wanted}
    wrong = [name for name, comparison in found.items() if comparison.fault]
    if not wrong or set(wanted).issubset(check.spec.graph.outputs):
        return Findings(found)
    return Findings(found, f"the first line that differs is '{wrong[0]}', which {found[wrong[0]].fault}")
