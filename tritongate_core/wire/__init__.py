"""Bytes to tensors and back, per protocol. Pure functions, no I/O."""
