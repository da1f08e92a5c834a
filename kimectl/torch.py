"""A plan as a torch module, which `torch.compile` and CUDA graphs can hold, and kimectl as a backend."""

import itertools
import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch

from kimectl.backend.report import CompileReport, history
from kimectl.base.errors import InputError, needing_packages
from kimectl.base.files import StrPath
from kimectl.base.parameters import BY_NAME, expect
from kimectl.base.sizes import OPERATORS, Size
from kimectl.plan.model import Plan
from kimectl.runtime.loaded import LoadedPlan
from kimectl.runtime.loading import load

__all__ = ["CompileReport", "PlanModule", "backend", "compile_report"]

# An operator takes only tensors and constants, so it finds its plan by a name.
_plans: weakref.WeakValueDictionary[str, LoadedPlan] = weakref.WeakValueDictionary()
# A tensor that stands for a plan's state. Traced calls hand it on, so torch.compile keeps each, in order.
_tokens: weakref.WeakKeyDictionary[LoadedPlan, torch.Tensor] = weakref.WeakKeyDictionary()
_serials = itertools.count()


class PlanModule(torch.nn.Module):  # type: ignore[misc]
    """Runs a plan, for inference. A path or a Plan is loaded, as `.plan`, with `device` and `state`."""

    def __init__(
        self,
        plan: StrPath | Plan | LoadedPlan,
        device: object = "cuda",
        *,
        state: Mapping[str, int] | None = None,
    ) -> None:
        super().__init__()
        if state is not None and isinstance(plan, LoadedPlan):
            raise InputError(f"{plan.name} is loaded already, so state= cannot size it")
        self.plan = plan if isinstance(plan, LoadedPlan) else load(plan, device, state=state)
        self._token = None
        if self.plan.state:
            with torch.inference_mode(False):
                self._token = _tokens.setdefault(self.plan, torch.zeros((), device=self.plan.device))
            torch._dynamo.mark_static_address(self._token)
        # torch keeps compiled graphs on disk by their constants. The key tells plans of other shapes apart.
        self._handle = f"{self.plan.key}:{next(_serials)}"
        self._input_names = tuple(tensor.name for tensor in self.plan.inputs)
        self._output_names = tuple(tensor.name for tensor in self.plan.outputs)
        _plans[self._handle] = self.plan

    def forward(self, /, *inputs: torch.Tensor, **named: torch.Tensor) -> Any:
        """Takes the inputs in the spec's order or by name. One output is a tensor, and several are a dict."""
        rest = self._input_names[len(inputs) :]
        if len(inputs) > len(self._input_names) or sorted(named) != sorted(rest):
            raise InputError(
                f"{self.plan.name} takes the inputs ({', '.join(self._input_names)}), but got "
                f"{len(inputs)} by position and ({', '.join(named)}) by name"
            )
        tensors = [*inputs, *[named[name] for name in rest]]
        for name, tensor in zip(self._input_names, tensors, strict=True):
            if not isinstance(tensor, torch.Tensor):
                raise InputError(f"the input '{name}' must be a torch tensor, not {type(tensor).__name__}")
            if tensor.layout != torch.strided or tensor.is_nested:
                raise InputError(f"the input '{name}' is sparse or nested; pass a plain, dense tensor")
        if self._token is not None and torch.compiler.is_compiling():
            *outputs, token = _run([*tensors, self._token], self._handle)
            self._token.copy_(token.detach())
        else:
            outputs = _run(tensors, self._handle)
        return outputs[0] if len(outputs) == 1 else dict(zip(self._output_names, outputs, strict=True))

    def refit(
        self,
        state_dict: Mapping[str, Any],
        prefix: str = "",
        partial: bool = False,
        *,
        dims: Mapping[str, int] | None = None,
        check: bool = True,
        lora: StrPath | None = None,
        keep_state: bool = False,
    ) -> None:
        """Takes the weights from the keys that start with `prefix`, as `LoadedPlan.refit` does."""
        expect(BY_NAME, state_dict=state_dict)
        self.plan.refit(
            state_dict, partial, prefix=prefix, dims=dims, check=check, lora=lora, keep_state=keep_state
        )

    def extra_repr(self) -> str:
        return f"{self.plan.name!r} on {self.plan.device}"

    def __getstate__(self) -> NoReturn:
        raise InputError("a PlanModule cannot be copied or pickled; use .plan.save(path), and load that")

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: object,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """As torch's own layers do: takes what is there, and leaves the verdict to `load_state_dict`."""
        try:
            match = self.plan._refit_present(state_dict, prefix)
        except InputError as error:
            error_msgs.append(str(error))
        else:
            missing_keys += match.missing_keys()
            unexpected_keys += match.strays.values()


def backend(
    module: torch.fx.GraphModule,
    examples: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """What `torch.compile(model, backend="kimectl")` names. It may be passed in place of the name."""
    with needing_packages("the backend kimectl"):
        from kimectl.backend.entry import compile_graph

    return compile_graph(module, examples, mode, options)


backend.reset = history.clear  # type: ignore[attr-defined]


def compile_report() -> CompileReport:
    """For each graph since the last `torch.compiler.reset()`, what runs in plans and what in PyTorch."""
    return CompileReport(list(history.graphs))


def _call(inputs: list[torch.Tensor], handle: str) -> list[torch.Tensor]:
    """A token after the inputs comes back after the outputs."""
    plan = _plans[handle]
    result = plan({each.name: tensor for each, tensor in zip(plan.inputs, inputs, strict=False)})
    outputs = list(result.values()) if isinstance(result, dict) else [result]
    return outputs + [torch.empty_like(token) for token in inputs[len(plan.inputs) :]]


def _traced_size(size: Size, dims: Mapping[Size, Any]) -> Any:
    if not isinstance(size, tuple):
        return dims.get(size, 1) if isinstance(size, str) else size
    operation = {"min": torch.sym_min, "max": torch.sym_max}.get(size[0], OPERATORS[size[0]])
    return operation(_traced_size(size[1], dims), _traced_size(size[2], dims))


def _trace_call(inputs: list[torch.Tensor], handle: str) -> list[torch.Tensor]:
    """The outputs' shapes. Comparing a size here would tie the graph to a bucket, so the call checks them."""
    plan = _plans[handle]
    dims: dict[Size, Any] = {}
    leading: dict[Size, tuple[Any, ...]] = {}
    for declared, tensor in zip(plan.inputs, inputs, strict=False):
        shape, extra = tuple(tensor.shape), tensor.dim() - len(declared.shape)
        if extra > 0 and declared.shape and isinstance(declared.shape[0], str):
            leading.setdefault(declared.shape[0], shape[: extra + 1])
            shape = (math.prod(shape[: extra + 1]), *shape[extra + 1 :])
        dims = dict(zip(declared.shape, shape, strict=False)) | dims
    outputs = []
    for declared in plan.outputs:
        flat = [_traced_size(axis, dims) for axis in declared.shape]
        shape = (*leading.get(declared.shape[0], flat[:1]), *flat[1:]) if flat else ()
        outputs.append(inputs[0].new_empty(shape, dtype=getattr(torch, declared.dtype.numpy.name)))
    return outputs + [torch.empty_like(token) for token in inputs[len(plan.inputs) :]]


def _refuse(gradients: list[torch.Tensor]) -> torch.Tensor:
    raise InputError(
        "a kimectl plan is for inference and has no backward pass; detach its inputs, or use torch.no_grad()"
    )


def _remember(ctx: Any, inputs: tuple[list[torch.Tensor], str], output: object) -> None:
    ctx.inputs = [(tensor.shape, tensor.dtype, tensor.requires_grad) for tensor in inputs[0]]


def _backward(ctx: Any, gradients: list[torch.Tensor]) -> tuple[list[torch.Tensor | None], None]:
    # torch.compile traces this even if it never runs, so the refusal is an operator of its own.
    refusal = _no_backward(gradients)
    return [refusal.to(dtype).expand(shape) if needed else None for shape, dtype, needed in ctx.inputs], None


_no_backward = torch.library.custom_op("kimectl::no_backward", _refuse, mutates_args=())
_no_backward.register_fake(lambda gradients: gradients[0].new_empty(()))
_run = torch.library.custom_op("kimectl::run", _call, mutates_args=())
_run.register_fake(_trace_call)
_run.register_autograd(_backward, setup_context=_remember)
