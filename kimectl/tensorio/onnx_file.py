"""Reading an ONNX file: its graph, with functions inlined and nodes in order, and the tensors that it stores.

Importing this needs the `onnx` extra; see `formats.needing_onnx`.
"""

import logging
import math
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes.common import InlinePass

from kimectl.base.dtypes import Array, DType, find_dtype
from kimectl.base.errors import InputError
from kimectl.base.files import StrPath
from kimectl.base.text import printable
from kimectl.tensorio.formats import Format, identify
from kimectl.tensorio.mapped import LazyTensor, MappedFile, map_file, view

_MOST_NODES, _MOST_CALLS = 200_000, 8192  # with functions inlined
_MOST_BYTES = 2**31 - 1  # protobuf's own limit
_MOST_AXES = 32
_CONSTANT_TYPES = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}

# It logs what it finds odd and goes on. What matters of that is raised here.
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())


def dtype_of(element: ir.DataType) -> DType | str:
    """ONNX's own word, for a type that kimectl lacks."""
    word = element.name.lower()
    spellings = {"float8e4m3fn": "fp8_e4m3", "float8e5m2": "fp8_e5m2"}
    return find_dtype(spellings.get(word, word)) or word


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for _, attribute in sorted(node.attributes.items()):
        if attribute.type is ir.AttributeType.GRAPH and not attribute.is_ref():
            yield attribute.as_graph()


class OnnxFile:
    """`path` names the model in messages, and says where its external data is."""

    def __init__(self, proto: onnx.ModelProto, path: Path, data: MappedFile | None = None) -> None:
        self.path = path
        self._files = {path.name: data} if data is not None else {}
        self._tensors: dict[ir.Value, LazyTensor | None] = {}
        if not (proto.graph.output and proto.opset_import):
            raise self.error("it has no graph with outputs, or no opset")
        try:
            self.model = ir.serde.deserialize_model(proto)
            _inline(self.model, path)
            self.model.graph.sort()
        except (InputError, MemoryError):
            raise
        except Exception as error:  # onnx-ir does not say what a malformed model makes it raise
            raise self.error(_first_cause(error)) from None

    @staticmethod
    def read(path: StrPath) -> "OnnxFile":
        path, data = Path(path), map_file(path)
        if (found := identify(path, data)) is not Format.ONNX:
            raise InputError(f"{path} is not an ONNX model: it is {found.value}")
        if len(data) > _MOST_BYTES:
            raise InputError(f"{path} is over 2 GiB, which no ONNX file can be; save it with external data")
        proto, content = onnx.ModelProto(), data.bytes_at(0, len(data))
        data.check()
        try:
            proto.ParseFromString(content)
        except (DecodeError, RecursionError, UnicodeDecodeError):
            raise InputError(f"{path} is not an ONNX model, or is damaged or cut short") from None
        return OnnxFile(proto, path, data)

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.path} is not a valid ONNX model: {printable(cause)}")

    def files(self) -> tuple[MappedFile, ...]:
        return tuple(self._files.values())

    def stored(self, value: ir.Value) -> LazyTensor | None:
        """The tensor of an initializer or of a `Constant` node."""
        if value not in self._tensors:
            tensor = value.const_value if value.is_initializer() else _constant(value.producer())
            self._tensors[value] = None if tensor is None else self.lazy(tensor, str(value.name))
        return self._tensors[value]

    def lazy(self, tensor: ir.TensorProtocol, name: str) -> LazyTensor:
        try:
            shape, dtype = tuple(tensor.shape.numpy()), dtype_of(tensor.dtype)
        except ValueError as error:
            raise self.error(f"the tensor '{name}' has a bad type ({error})") from None
        if min(shape, default=0) < 0 or len(shape) > _MOST_AXES or math.prod(filter(None, shape)) >> 48:
            raise self.error(f"the tensor '{name}' has the shape {list(shape[:_MOST_AXES])}")
        if isinstance(dtype, str):

            def refuse() -> Array:
                raise InputError(printable(f"{self.path}: '{name}' is {dtype}, which kimectl does not have"))

            return LazyTensor(shape, dtype, refuse)
        if isinstance(tensor, ir.ExternalTensor):
            return self._external(tensor, name, shape, dtype)
        return LazyTensor(shape, dtype, cache(lambda: self._inline(tensor, name, shape, dtype)))

    def _inline(self, tensor: ir.TensorProtocol, name: str, shape: tuple[int, ...], dtype: DType) -> Array:
        error, proto = self.error(f"the data of '{name}' does not fill its shape {list(shape)}"), tensor.raw
        if isinstance(proto, onnx.TensorProto):
            if proto.HasField("raw_data"):
                if len(raw := proto.raw_data) != math.prod(shape) * dtype.bytes:
                    raise error
                return np.frombuffer(raw, dtype.numpy).reshape(shape)
            lists = proto.float_data, proto.int32_data, proto.int64_data, proto.double_data
            if sum(map(len, lists)) != math.prod(shape):
                raise error
        try:
            return np.asarray(tensor.numpy(), dtype.numpy).reshape(shape)
        except (ValueError, TypeError, AssertionError):
            raise error from None

    def _external(
        self, tensor: ir.ExternalTensor, name: str, shape: tuple[int, ...], dtype: DType
    ) -> LazyTensor:
        location, offset, size = str(tensor.location), tensor.offset or 0, math.prod(shape) * dtype.bytes
        if tensor.length not in (None, size):
            raise self.error(f"'{name}' takes {size:,} bytes, but its external data has {tensor.length:,}")
        if not size:
            return LazyTensor.of(np.empty(shape, dtype.numpy))
        if location not in self._files:
            self._files[location] = _open_beside(self.path, location)
        data = self._files[location]
        if not 0 <= offset <= len(data) - size:
            raise InputError(
                f"{self.path.parent / location} has {len(data):,} bytes, but {self.path.name} puts "
                f"'{printable(name)}' at bytes {offset:,} to {offset + size:,}; is it cut short, or from "
                "another export?"
            )
        return LazyTensor(shape, dtype, lambda: view(data, offset, shape, dtype.numpy))


def _open_beside(model: Path, location: str) -> MappedFile:
    outside = InputError(f"{model} names the external data {location!r}, which is outside its folder")
    if location.startswith("/") or ".." in PurePosixPath(location).parts or not location.isprintable():
        raise outside
    path = model.parent / location
    real = Path(os.path.realpath(path))
    # In Hugging Face's cache, the model and its data are both links into one folder.
    is_beside_real_model = real.parent == Path(os.path.realpath(model)).parent
    if not (is_beside_real_model or real.is_relative_to(os.path.realpath(model.parent))):
        raise InputError(f"{outside}: a link leads to {real}; copy the data into the folder")
    if not os.path.exists(path):
        raise InputError(f"{path}, which holds the weights of {model.name}, is missing; download it too")
    data = map_file(real)
    identify(path, data)  # which refuses a Git LFS pointer
    return data


def _constant(node: ir.Node | None) -> ir.TensorProtocol | None:
    if node is None or (node.domain, node.op_type) != ("", "Constant"):
        return None
    numbers = ir.AttributeType.FLOAT, ir.AttributeType.FLOATS, ir.AttributeType.INT, ir.AttributeType.INTS
    for name, attribute in node.attributes.items():
        if attribute.is_ref():
            continue
        if name == "value" and attribute.type is ir.AttributeType.TENSOR:
            return attribute.as_tensor()
        if name in _CONSTANT_TYPES and attribute.type in numbers:
            return ir.Tensor(np.array(attribute.value).astype(_CONSTANT_TYPES[name]))
    return None


def _inline(model: ir.Model, path: Path) -> None:
    """It counts first, since a few functions that each call the next twice make millions of nodes."""
    bodies = {
        name: [node.op_identifier() for node in function.all_nodes()]
        for name, function in model.functions.items()
    }
    pending, nodes, calls = [node.op_identifier() for node in model.graph.all_nodes()], 0, list[object]()
    while pending:
        if (op := pending.pop()) in bodies:
            calls.append(op)
            pending += bodies[op]
        nodes += 1
        if nodes + len(pending) > _MOST_NODES or len(calls) > _MOST_CALLS:
            raise InputError(
                f"{path} passes the limit of {_MOST_NODES:,} nodes, or of {_MOST_CALLS:,} calls of functions"
            )
    for unused in bodies.keys() - set(calls):
        del model.functions[unused]
    if calls:
        InlinePass()(model)


def _first_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]
