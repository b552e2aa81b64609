"""The parts of `tritongate predict`."""
