"""The row check's tracer and rules for ONNX graphs."""
