"""The row check's tracer and rules for TensorFlow graphs."""
