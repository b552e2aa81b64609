"""Each protocol's routes, and its errors in its own form."""
