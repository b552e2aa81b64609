"""Decides whether a new version may take over from the current one, and remembers the versions that are held."""
