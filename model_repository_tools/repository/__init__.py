"""Writes planned models into a Triton model repository."""
