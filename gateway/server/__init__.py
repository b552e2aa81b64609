"""The ASGI app and what surrounds every protocol: probes, logs and the listener."""
