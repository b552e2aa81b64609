"""The rules by which two answers to one request are equal, for `tritongate compare` and the gateway's cut-over."""
