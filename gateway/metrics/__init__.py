"""What the gateway and its supervisor count, how their processes share it, and how it is shown."""
