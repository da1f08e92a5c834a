"""An ONNX file as a checkpoint. Importing these modules needs the `onnx` extra."""
