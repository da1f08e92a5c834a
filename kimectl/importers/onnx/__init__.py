"""An ONNX model as a traced one. Importing this needs the `onnx` extra."""

from kimectl.importers.onnx.reader import open_onnx, read_onnx

__all__ = ["open_onnx", "read_onnx"]
