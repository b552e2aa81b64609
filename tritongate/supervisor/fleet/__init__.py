"""Keeps the services of `serve` in step with their settings files and their sources."""
