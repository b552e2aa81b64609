"""Runs the embedded Triton and the gateway's workers. It prints nothing itself, and reports through `logging`."""
