"""Loads an export with its framework and finds its signatures. Only the child process imports a format's folder."""
