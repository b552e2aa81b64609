"""Moves live traffic from the old servers to ours, and compares their answers. It runs only under `--cutover`."""
