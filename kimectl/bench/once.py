"""Running a plan file once, and checking the result against NumPy."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from kimectl.bench.accuracy import Comparison, compare_arrays, output_tolerance
from kimectl.bench.samples import distributions, random_array
from kimectl.dtypes import Array
from kimectl.errors import InputError
from kimectl.files import StrPath
from kimectl.loading import load
from kimectl.plan.file import read_plan
from kimectl.plan.model import Plan
from kimectl.plan.safetensors import read_tensors
from kimectl.plan.values import in_memory
from kimectl.plan.weights import host_values
from kimectl.runtime.request import find_bucket
from kimectl.spec.check import check_spec


@dataclass(frozen=True)
class Run:
    device: str
    random_weights: bool
    outputs: Mapping[str, Array]
    comparisons: Mapping[str, Comparison]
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
    path: StrPath, inputs: StrPath | None, device: str, check: bool, sizes: Mapping[str, int]
) -> Run:
    stored = read_plan(path)
    if stored.missing and not check:
        raise InputError(
            f"{path} is stripped: it has no values for {', '.join(stored.missing)}; add them with "
            f"`kimectl refit`, or run it on random ones with --check"
        )
    arrays = random_inputs(stored, sizes) if inputs is None else read_tensors(inputs)
    plan = with_random_weights(stored)

    def outputs_on(where: str) -> tuple[str, dict[str, Array]]:
        with load(plan, where) as loaded:
            try:
                result = loaded(arrays)
            except InputError as error:
                raise InputError(f"{inputs or path}: {error}") from None
            return loaded.device, result if isinstance(result, dict) else {plan.outputs[0].name: result}

    used, outputs = outputs_on(device)
    comparisons = {}
    if check:
        spec, reference = check_spec(plan.spec, plan.name), outputs if used == "cpu" else outputs_on("cpu")[1]
        comparisons = {
            name: compare_arrays(outputs[name], reference[name], output_tolerance(spec, name))
            for name in outputs
        }
    return Run(used, bool(stored.missing), outputs, comparisons, plan)
