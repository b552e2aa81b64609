"""Runs a decoded request on Triton. It goes one way: dispatcher, batcher, inference, triton_pool."""
