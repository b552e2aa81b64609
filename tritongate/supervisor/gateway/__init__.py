"""Runs the gateway's workers, with their tokens, certificates and cut-over file."""
