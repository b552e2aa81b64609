"""Decides on evidence whether a signature's requests may be merged."""
