"""The ASGI app and what surrounds every protocol: probes, metrics, logs and the listener."""
