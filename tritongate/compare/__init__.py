"""`tritongate compare`: the same requests to two sides, and how their answers differ."""
