"""A gateway worker's settings, with the command line's defaults."""

from gateway.server.settings import WorkerSettings
from tritongate.commands.options import ServeOptions


def worker_settings(**changes):
    defaults = {
        "triton": [],
        "workers": ServeOptions.workers,
        "max_body_bytes": ServeOptions.max_body_mb << 20,
        "max_flight_bytes": ServeOptions.max_flight_mb << 20,
        "max_flight_requests": ServeOptions.max_flight_requests,
        "record_rate": ServeOptions.record_rate,
        "record_max_bytes": ServeOptions.record_max_mb << 20,
    }
    return WorkerSettings(**defaults | changes)
