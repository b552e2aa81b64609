"""Turns SavedModel and ONNX exports into an ordinary Triton model repository."""
