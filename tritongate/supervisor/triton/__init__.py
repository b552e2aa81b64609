"""Runs the embedded Triton, and keeps its models loaded and current."""
