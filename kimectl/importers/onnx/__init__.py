"""An ONNX model as a traced one. Importing this needs the `onnx` extra."""

from kimectl.checkpoints.onnx.record import OnnxWeights
from kimectl.importers.onnx.comparing import check_same_model, computation_of
from kimectl.importers.onnx.reader import import_like, read_onnx

__all__ = ["OnnxWeights", "check_same_model", "computation_of", "import_like", "read_onnx"]
