"""A handler for each protocol: its routes, its credentials, and its form of errors."""
