"""Answers serving clients by calling Triton. Imports no framework, none of the tools and no user code."""
