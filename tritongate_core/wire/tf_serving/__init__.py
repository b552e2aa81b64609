"""TensorFlow Serving's gRPC messages and REST bodies."""
