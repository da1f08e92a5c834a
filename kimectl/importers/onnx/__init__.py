"""An ONNX model as a traced one. Importing this needs the `onnx` extra."""

from kimectl.importers.onnx.reader import import_like, open_onnx, read_onnx

__all__ = ["import_like", "open_onnx", "read_onnx"]
