"""What Dynamo calls with each graph that it captures."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.exc import RestartAnalysis

from kimectl.backend.judging import training_op
from kimectl.backend.nodes import described, tensors_of
from kimectl.backend.options import read_options
from kimectl.backend.partition import partitioned
from kimectl.backend.report import GraphReport, failure, history, log
from kimectl.backend.tracing import trace
from kimectl.base.errors import CheckError, MachineError
from kimectl.importers.exported.graphs import op_name, place_of

_GRADIENTS = "it records gradients; for inference, call it under torch.no_grad() or torch.inference_mode()"
_REFERENCE = (
    "kimectl has no kernels for the CPU. Plans for CPU tensors run its NumPy reference, which checks results "
    "and shows the split, but is far slower than PyTorch; for speed, move the model and its inputs to a GPU"
)


def compile_graph(
    module: Any, examples: Sequence[Any], mode: str | None, given: Mapping[str, Any] | None
) -> Any:
    options = read_options(mode, given)
    calls = [node for node in module.graph.nodes if node.op.startswith("call_")]
    report = GraphReport(place_of(calls[0]) if calls else "an unknown line", _obstacle(calls, examples))

    def rewrite(traced: Any) -> Any:
        if node := training_op(traced.graph.nodes):
            report.why = (
                f"{op_name(node)} at {place_of(node)} is in training mode; for inference, call eval()"
            )
            history.tell("training", f"kimectl leaves a graph to PyTorch, since {report.why}")
            return traced
        report.why = ""
        return partitioned(traced, options, report)

    if not report.why:
        report.why = _GRADIENTS  # unless PyTorch too takes it for inference
        try:
            compiled = trace(module, examples, rewrite)
        except (RestartAnalysis, MachineError, CheckError, MemoryError, Warning):
            raise
        except Exception as error:  # PyTorch can still run it, whatever went wrong
            report.why = failure("splitting it", error)
            log.warning("kimectl: the graph at %s runs in PyTorch: %s", report.place, report.why)
    if report.why:
        compiled, report.runs = module.forward, []
        report.left = [described(node, report.why) for node in calls if _results(node)]
    history.graphs.append(report)
    log.info("%s", report.summary)
    if report.why == _GRADIENTS:
        history.tell(
            "gradients", f"kimectl leaves the graph at {report.place} to PyTorch, since {report.why}"
        )
    if any(run.device == "cpu" for run in report.runs):
        history.tell("reference", _REFERENCE)
    return compiled


def _results(node: Any) -> list[Any]:
    return tensors_of(node.meta.get("example_value"))


def _obstacle(calls: Sequence[Any], examples: Sequence[Any]) -> str:
    """What keeps a whole graph in PyTorch."""
    if torch.is_grad_enabled() and any(each.grad_fn for node in calls for each in _results(node)):
        return _GRADIENTS
    for each in filter(torch.is_tensor, examples):
        if type(each) not in (torch.Tensor, torch.nn.Parameter) or each.is_nested:
            return f"an input is a {'nested tensor' if each.is_nested else type(each).__name__}"
    if any("stream" in op_name(node) for node in calls):
        return "it works with CUDA streams"
    return ""
