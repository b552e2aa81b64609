"""Runs the gateway's workers, with their tokens and certificates."""
