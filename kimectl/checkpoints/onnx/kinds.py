"""Which of an ONNX file's tensors are weights, which a refit replaces, and which are constants."""

import math
import re
from collections.abc import Callable, Iterable

import numpy as np
import onnx_ir as ir

from kimectl.base.dtypes import DType
from kimectl.checkpoints.onnx.uses import Use, Walk
from kimectl.tensorio.mapped import fetch
from kimectl.tensorio.onnx_file import OnnxFile

_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_PERSISTENT = "pkg.torch.export.graph_signature.InputSpec.persistent"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_REWRITES = "pkg.onnxscript.rewriter.rule_name"

# The inputs that must be known while compiling, by op.
SETTINGS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Split", "SplitToSequence", "Squeeze", "Unsqueeze"), (1,)),
    **dict.fromkeys(("Upsample", "CumSum", "Trilu", "OneHot", "CenterCropPad", "SequenceAt"), (1,)),
    **dict.fromkeys(("ConstantOfShape", "If"), (0,)),
    **{f"Reduce{kind}": (1,) for kind in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2")},
    **{f"Reduce{kind}": (1,) for kind in ("SumSquare", "LogSum", "LogSumExp")},
    "Slice": (1, 2, 3, 4),
    "Resize": (1, 2, 3),
    "Pad": (1, 2, 3),
    "Range": (0, 1, 2),
    "Dropout": (2,),
}
# All but the first input of these are parameters, whatever their size.
LAYERS = ("Conv", "ConvTranspose", "Gemm")
NORMS = tuple(f"{kind}Normalization" for kind in ("Batch", "Layer", "Instance", "Group", "RMS"))
_TAKE_CODES = ("DequantizeLinear", "MatMulInteger", "ConvInteger")
_MASKED = -1e4


def _behind(values: Iterable[ir.Value | None], passes: Callable[[ir.Node], bool]) -> set[ir.Value]:
    found, pending = set[ir.Value](), list(values)
    while pending:
        if (value := pending.pop()) is not None and value not in found:
            found.add(value)
            pending += node.inputs if (node := value.producer()) and passes(node) else ()
    return found


class Kinds:
    def __init__(self, file: OnnxFile, walk: Walk) -> None:
        self._is_torch = file.model.producer_name == "pytorch"
        self._has_kinds = any(_KIND in each.metadata_props for each in file.model.graph.initializers.values())
        signature = str(file.model.graph.metadata_props.get(_SIGNATURE))
        self._saved = set(
            re.findall(r"(?:PARAMETER|BUFFER) target='([^']*)'(?! persistent=False)", signature)
        )
        # Until an optimiser moves them, this exporter's own constants are all in nodes.
        self._keeps_constants_apart = (
            self._is_torch
            and not str(file.model.producer_version).startswith(("0.", "1."))
            and any(node.op_type == "Constant" for node in file.model.graph)
        )
        settings = (
            value
            for node in walk.nodes
            for index, value in enumerate(node.inputs)
            if index in SETTINGS.get(node.op_type, ())
        )
        self._settings = _behind(settings, lambda node: node.op_type not in ("Shape", "Size"))
        angles = (value for node in walk.nodes if node.op_type in ("Sin", "Cos") for value in node.inputs)
        turning = ("Mul", "MatMul", "Einsum", "Concat", "Transpose", "Cast", "Expand", "Unsqueeze", "Reshape")
        self._frequencies = _behind(angles, lambda node: node.op_type in (*turning, "Identity"))

    @staticmethod
    def given_name(use: Use) -> str | None:
        """The name that the model's author gave the tensor. An exporter's own has a counter in it."""
        for name in (str(each.name) for each in use.aliases):
            is_path = len(name) < 512 and re.fullmatch(r"(?!\d+(\.\d+)?$)\w+(\.\w+)*", name, re.ASCII)
            if is_path and not re.fullmatch(r"\w*_\d+|\w+\.\d+|\d\w*", name):
                return name
        return None

    @staticmethod
    def folded_from(use: Use) -> list[str]:
        """The tensors that the newer exporter worked it out from."""
        return re.findall(r"'([^']*)'", str(use.source.metadata_props.get(_FOLDED_FROM, "")))

    def is_rewritten(self, use: Use) -> bool:
        """Whether an optimiser has changed it and kept its name, as in folding a batch norm."""
        if use.node and "FuseBatchNorm" in str(use.node.metadata_props.get(_REWRITES)):
            return True
        return self._has_kinds and _KIND not in use.source.metadata_props

    def is_weight(self, use: Use) -> bool:
        tensor, source, (op, index) = use.tensor, use.source, use.slot
        count, name = math.prod(tensor.shape), None if self.is_rewritten(use) else self.given_name(use)
        if not isinstance(tensor.dtype, DType) or not count or use.aliases[0] in self._settings:
            return False
        if not tensor.dtype.is_float:
            return op in _TAKE_CODES and index == (0 if op == "DequantizeLinear" else 1) and count > 1
        # PyTorch puts no parameter into a node, and a buffer that it does not save is in no checkpoint.
        if (self._is_torch and not source.is_initializer()) or source.metadata_props.get(
            _PERSISTENT
        ) == "False":
            return False
        is_vector = count in tensor.shape
        if is_vector and source in self._frequencies and (not name or name.endswith("inv_freq")):
            return False
        is_computed = self._is_from_parameters(use)
        if is_computed is False:
            return False
        if op in (*LAYERS, "MatMul") or (op, index) == ("Gather", 0):
            return True
        if is_computed:  # even ones and zeros, which training would change
            return is_vector or count == 1 or not self._is_plain(use, is_vector, allows_uniform=False)
        if count == 1:
            is_parameter = self._is_torch or (name and "." in name) or op in (*NORMS, "PRelu")
            return bool(name and is_parameter and index not in SETTINGS.get(op, ()))
        return bool(name) or not self._is_plain(use, is_vector, allows_uniform=self._is_torch)

    def _is_from_parameters(self, use: Use) -> bool | None:
        """Whether PyTorch's exporter worked it out from what a checkpoint holds. None if nothing says."""
        if self._saved and (listed := self.folded_from(use)):
            return not self._saved.isdisjoint(listed)
        return True if self._keeps_constants_apart and str(use.source.name).startswith("onnx::") else None

    def _is_plain(self, use: Use, is_vector: bool, allows_uniform: bool) -> bool:
        """Whether it is a mask, or the ones and zeros that stand for parameters that a layer lacks."""
        values = use.tensor.load().reshape(-1)
        for part in (values[:64], values):
            found = fetch(part).astype(np.float32, copy=False)
            if not ((found == 0) | (found == 1) | (found <= _MASKED)).all():
                return False
        return allows_uniform or bool((found <= _MASKED).any()) or (not is_vector and bool(np.ptp(found)))
