"""An ONNX file as a checkpoint. Importing these modules needs the `onnx` extra."""

# The asset in which a plan remembers the ONNX file that it came from.
RECORD = "onnx.json"
