"""What the onnx package knows of a node with no translation: its outputs' types, or their constant values."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from kimectl.base.dtypes import Array, DType
from kimectl.base.sizes import Shape, Size, format_size
from kimectl.importers.traced.graph import Reads, Value
from kimectl.importers.traced.known import known
from kimectl.tensorio.onnx_file import dtype_of, subgraphs

_MOST_ELEMENTS = 1 << 18
# Each is deterministic, and takes a time in proportion to its tensors.
FOLDED = ("NonZero", "Compress", "TopK", "CumProd", "HannWindow", "HammingWindow", "BlackmanWindow")
_SIZED_BY_VALUES = ("NonZero", "Compress")


def _arrays(arguments: Sequence[Value | None]) -> dict[str, Array]:
    constants = {
        f"in{index}": each for index, each in enumerate(arguments) if each and each.reads is Reads.NOTHING
    }
    found = {name: known(each, _MOST_ELEMENTS) for name, each in constants.items()}
    return {
        name: np.array(array, constants[name].dtype.numpy)
        for name, array in found.items()
        if array is not None and array.size <= _MOST_ELEMENTS
    }


def _proto(node: ir.Node) -> onnx.NodeProto:
    proto = ir.serde.serialize_node(node)
    proto.input[:] = ["" if each is None else f"in{index}" for index, each in enumerate(node.inputs)]
    proto.output[:] = [f"out{index}" for index in range(len(proto.output))]
    return proto


def inferred(node: ir.Node, opset: int, arguments: Sequence[Value | None]) -> dict[int, tuple[Shape, DType]]:
    """By the outputs' places. Those that are not fully known are left out."""
    if node.domain or any(subgraphs(node)):
        return {}
    types, sizes = {}, dict[str, Size]()
    for index, each in enumerate(arguments):
        if each is not None:
            sizes |= {format_size(size): size for size in each.shape}
            shape = [size if isinstance(size, int) else format_size(size) for size in each.shape]
            element = onnx.helper.np_dtype_to_tensor_dtype(each.dtype.numpy)
            types[f"in{index}"] = onnx.helper.make_tensor_type_proto(element, shape)
    data = {name: onnx.numpy_helper.from_array(array) for name, array in _arrays(arguments).items()}
    try:
        schema = onnx.defs.get_schema(node.op_type, opset)
        found = onnx.shape_inference.infer_node_outputs(schema, _proto(node), types, data)
    except Exception:  # the node is refused in any case, and C++ raises several kinds
        return {}
    protos = {index: found[name] for index in range(len(node.outputs)) if (name := f"out{index}") in found}
    return {index: typed for index, proto in protos.items() if (typed := _typed(proto.tensor_type, sizes))}


def _typed(proto: onnx.TypeProto.Tensor, sizes: Mapping[str, Size]) -> tuple[Shape, DType] | None:
    axes = [each.dim_value if each.dim_value > 0 else sizes.get(each.dim_param) for each in proto.shape.dim]
    dtype = dtype_of(ir.DataType(proto.elem_type))
    if not proto.HasField("shape") or None in axes or isinstance(dtype, str):
        return None
    return tuple(each for each in axes if each is not None), dtype


def folded(node: ir.Node, opset: int, arguments: Sequence[Value | None]) -> list[Array] | None:
    """The outputs of one of FOLDED, if its inputs are small constants."""
    arrays = _arrays(arguments)
    if node.domain or node.op_type not in FOLDED or len(arrays) < len([each for each in arguments if each]):
        return None
    if node.op_type not in _SIZED_BY_VALUES:
        shapes = [shape for shape, _ in inferred(node, opset, arguments).values()]
        counts = [math.prod(size for size in shape if isinstance(size, int)) for shape in shapes]
        if len(counts) < len(node.outputs) or max(counts) > _MOST_ELEMENTS:
            return None
    from onnx.reference import ReferenceEvaluator  # only now, since it imports hundreds of modules

    try:
        with warnings.catch_warnings(action="ignore"):
            results: Any = ReferenceEvaluator(_proto(node), opsets={"": opset}).run(None, arrays)
    except Exception:  # NumPy's, for a malformed node, which is then refused
        return None
    return [np.asarray(each) for each in results]
