"""OpenTelemetry spans: one for each request, with a child for each of its phases.

The official SDK reads the standard OTEL_* variables, and exports from a thread of its own through a bounded queue. So a
collector that is slow or away loses spans, and delays no request. The SDK is imported only if an endpoint is set.
"""

import asyncio
import logging
import os
import threading
import time
from pkgutil import resolve_name
from typing import Any

from gateway.dispatch.timeline import Timeline
from gateway.protocols.call import Call
from gateway.protocols.exchange import Exchange, Reply

_log = logging.getLogger(__name__)

_EXPORTERS = {
    "http/protobuf": "opentelemetry.exporter.otlp.proto.http.trace_exporter:OTLPSpanExporter",
    "grpc": "opentelemetry.exporter.otlp.proto.grpc.trace_exporter:OTLPSpanExporter",
}
_FLUSH_SECONDS = 2
_MAX_PATH_LENGTH = 200


class Tracer:
    def __init__(self, protocol: str) -> None:
        from opentelemetry import trace
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        if protocol not in _EXPORTERS:
            raise ValueError(f"OTEL_EXPORTER_OTLP_PROTOCOL must be {' or '.join(_EXPORTERS)}")
        resource = Resource.create({"service.name": "tritongate"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(resolve_name(_EXPORTERS[protocol])()))
        self._tracer = self._provider.get_tracer("tritongate")
        self._propagator = TraceContextTextMapPropagator()
        self._api = trace

    @staticmethod
    def from_environment() -> "Tracer | None":
        """None if tracing is off. A mistake in the variables turns it off too, since serving matters more."""
        if not _otlp_setting("ENDPOINT") or os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower() == "none":
            return None
        try:
            return Tracer(_otlp_setting("PROTOCOL").lower() or "http/protobuf")
        except (ValueError, OSError) as error:
            _log.warning("tracing is off: %s; correct the OTEL_* variables", error)
            return None

    def start(self, exchange: Exchange) -> Any:
        """Continue the caller's trace, or begin one. Triton's own spans become children of the returned one."""
        context, headers = exchange.context, dict[str, str]()
        parent, now = self._propagator.extract(dict(context.trace)), time.time_ns()
        started = now - round((time.perf_counter() - exchange.arrived) * 1e9)
        span = self._tracer.start_span("request", parent, self._api.SpanKind.SERVER, start_time=started)
        self._propagator.inject(headers, self._api.set_span_in_context(span))
        context.trace = tuple(headers.items())
        return span

    def end(self, span: Any, call: Call, reply: Reply, timeline: Timeline, ended: float) -> None:
        """No span holds an error's text, since that may quote the request's values."""
        if not span.is_recording():
            return

        def wall_clock(moment: float) -> int:
            return int(span.start_time + round((moment - call.exchange.arrived) * 1e9))

        parent, service = self._api.set_span_in_context(span), reply.service
        for phase, start, end in timeline.phases(ended):
            self._tracer.start_span(phase, parent, start_time=wall_clock(start)).end(wall_clock(end))
        name = service.name if service else call.listed
        attributes = {
            "url.path": call.exchange.scope["path"][:_MAX_PATH_LENGTH],
            "tritongate.protocol": call.protocol.name,
            "tritongate.service": name or None,
            "tritongate.version": service and service.version,
            "tritongate.status": reply.outcome,
            "tritongate.side": reply.side,
            "tritongate.merged": timeline.merged,
        }
        span.set_attributes({key: value for key, value in attributes.items() if value is not None})
        span.update_name(f"{call.protocol.name} {name}".strip())
        if reply.outcome in (408, 450) or reply.outcome >= 500:  # The other errors are the caller's own.
            span.set_status(self._api.StatusCode.ERROR)
        span.end(wall_clock(ended))

    async def close(self) -> None:
        """Send the last spans, but do not wait long for a collector that is away."""
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        await asyncio.to_thread(flushing.join, _FLUSH_SECONDS)


def _otlp_setting(name: str) -> str:
    """A variable for traces goes over the one for all signals."""
    variables = (f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}")
    return next(filter(None, (os.environ.get(variable, "").strip() for variable in variables)), "")
