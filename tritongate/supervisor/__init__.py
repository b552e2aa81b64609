"""Runs the embedded Triton and the gateway's workers, and leaves nothing behind."""
