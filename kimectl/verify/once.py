"""Running a plan file once, and checking the result against NumPy or against outputs from elsewhere."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from kimectl.base.dtypes import Array
from kimectl.base.errors import InputError, suggest
from kimectl.base.files import StrPath
from kimectl.base.sizes import format_shape
from kimectl.checkpoints.loading import host_values
from kimectl.plan.file import read_plan
from kimectl.plan.model import Plan
from kimectl.runtime.call import find_bucket
from kimectl.runtime.core.device import find_gpu
from kimectl.runtime.loading import load
from kimectl.spec.check import check_spec
from kimectl.tensorio.safetensors import read_tensors
from kimectl.tensorio.values import in_memory
from kimectl.verify.host_check import Findings, HostCheck
from kimectl.verify.samples import distributions, random_array
from kimectl.verify.tolerance import compare_arrays


@dataclass(frozen=True)
class Run:
    device: str
    random_weights: bool
    outputs: Mapping[str, Array]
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
    """A dim that `sizes` leaves out has its smallest bucket's size."""
    buckets = plan.programs[0].buckets
    find_bucket(buckets, sizes)
    spread, dims = distributions(check_spec(plan.spec, plan.name)), {**buckets[0].dims, **sizes}
    return {tensor.name: random_array(tensor, spread[tensor.name], dims, seed) for tensor in plan.inputs}


def run_once(
    path: StrPath,
    inputs: StrPath | None,
    device: str,
    sizes: Mapping[str, int],
    *,
    check: bool = False,
    expect: StrPath | None = None,
    tolerance: float | None = None,
) -> Run:
    """`tolerance` replaces the relative error that is allowed beside the outputs in the file `expect`."""
    stored = read_plan(path)
    if stored.missing and (expect or not check):
        advice = "" if expect else ", or run it on random ones with --check"
        raise InputError(
            f"{path} is stripped: it has no values for {', '.join(stored.missing)}; add them with "
            f"`kimectl refit`{advice}"
        )
    arrays = random_inputs(stored, sizes) if inputs is None else read_tensors(inputs)
    given = read_tensors(expect) if expect else {}
    plan = with_random_weights(stored)
    with load(plan, device) as loaded:
        try:
            result = loaded(arrays)
        except InputError as error:
            raise InputError(f"{inputs or path}: {error}") from None
    outputs = result if isinstance(result, dict) else {plan.outputs[0].name: result}

    checked = expected = None
    if check and loaded.device == "cpu":  # the outputs are the reference's own, and can only be not finite
        checked = Findings({name: compare_arrays(array, array, 0) for name, array in outputs.items()})
    elif check:
        checked = HostCheck(plan, arrays).verify(outputs, find_gpu(loaded.device))
    if expect:
        wanted = _matched(expect, given, outputs)
        if tolerance is None:
            expected = HostCheck(plan, arrays).expect(outputs, wanted)
        else:
            expected = Findings(
                {name: compare_arrays(outputs[name], wanted[name], tolerance) for name in wanted}
            )
    return Run(loaded.device, bool(stored.missing), outputs, checked, expected, plan)


def _matched(path: StrPath, given: Mapping[str, Array], outputs: Mapping[str, Array]) -> dict[str, Array]:
    """The expected value of some or all outputs. A lone tensor stands for the only output."""
    if not given:
        raise InputError(f"{path} holds no tensor")
    found = (
        dict(zip(outputs, given.values(), strict=True)) if len(given) == len(outputs) == 1 else dict(given)
    )
    for name, array in found.items():
        if name not in outputs:
            raise InputError(f"{path}: the plan has no output '{name}'{suggest(name, outputs)}")
        if array.shape != outputs[name].shape:
            raise InputError(
                f"{path}: '{name}' has shape {format_shape(array.shape)}, but the plan gave "
                f"{format_shape(outputs[name].shape)}"
            )
    return found
