"""A user's function as a plan's peer. It takes the plan's tensors and sizes by name."""

from dataclasses import replace
from functools import partial

import torch

from kimectl.base.errors import CheckError
from kimectl.base.sizes import resolve
from kimectl.bench.peers.pytorch import tensor_at
from kimectl.bench.peers.side import Implementation
from kimectl.bench.peers.torch_products import torch_dtype
from kimectl.callables.captured import CallUnderTest, use_stream
from kimectl.callables.declare import Call, arguments_for
from kimectl.callables.loading import CaseFile
from kimectl.callables.operands import Tensors, form, paired
from kimectl.verify.buffers import CheckResult
from kimectl.verify.reference import DeviceReference
from kimectl.verify.tolerance import foreign_tolerance


def function_side(
    file: CaseFile, call: Call, reference: DeviceReference, rotation_bytes: int, apart: bool
) -> Implementation:
    spec, device = reference.spec, use_stream(reference.tools)
    names = [each.name for each in spec.inputs] + [each.name for each in spec.weights]
    given = {name: tensor_at(reference, name, reference.address(name)) for name in names}
    outputs = {
        each.name: torch.empty(
            resolve(each.shape, reference.dims), dtype=torch_dtype(each.dtype), device=device
        )
        for each in spec.outputs
    }
    values = arguments_for(call.function, "it", {**reference.dims, **outputs, **given}, outputs)
    call = replace(call, writes=tuple(name for name in outputs if name in values))
    judge = partial(_judge, reference, {name: form(each) for name, each in outputs.items()})
    tested = CallUnderTest(reference.tools, file, call, values, values, judge)
    if (verdict := tested.verify()).fault:
        raise CheckError(verdict.fault)
    microseconds = tested.rough_microseconds()
    calls = tested.successive(tested.copies_for(rotation_bytes, 0, microseconds), microseconds, apart)
    if fault := tested.judge_again(calls):
        raise CheckError(f"after successive calls, {fault}")
    return Implementation(tested.replay(calls), verdict.error)


def _judge(reference: DeviceReference, forms: dict[str, str], results: Tensors) -> CheckResult:
    errors = []
    for name, ours in paired(results, list(forms), "the plan").items():
        dense = results[ours].detach().contiguous()
        if form(dense) != forms[name]:
            return CheckResult(0.0, f"its '{name}' is {form(dense)}, where the plan's is {forms[name]}")
        allowed = foreign_tolerance(reference.spec, reference.lines[name])
        found = reference.compare(name, dense.data_ptr(), allowed, foreign=True)
        if found.fault:
            return CheckResult(found.error, f"its '{name}' {found.fault}")
        errors.append(found.error)
    return CheckResult(max(errors))
