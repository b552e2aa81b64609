"""Builds a MindSpore Serving servable: one Triton model for its stages, and one for each model that it declares."""
