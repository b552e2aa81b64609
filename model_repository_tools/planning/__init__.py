"""Runs an export's signatures to learn how they can be served, and plans their Triton models."""
