"""The ASGI app and what surrounds every protocol: deadlines, health, metrics, the listener."""
