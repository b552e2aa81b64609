"""The public ports of `tritongate triton`: an Envoy proxy in front of Triton's private sockets.

Anyone who can call Triton's load API can run code, and its trace and log settings write files. So the proxy forwards
only the calls listed here. Triton's own restricted-protocol option does not fit: it would also block the repository
index, which every gateway reads, and it takes its secret on the command line.
"""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tritongate.supervisor.process import children, envoy
from tritongate.supervisor.triton.server import TritonPorts, TritonSetup

_ALLOWED_GRPC = (
    r"/inference\.GRPCInferenceService/(ModelInfer|ModelStreamInfer|Server(Live|Ready|Metadata)"
    r"|Model(Ready|Metadata|Config|Statistics)|RepositoryIndex)|/grpc\.health\.v1\.Health/Check"
)
_ALLOWED_HTTP = (
    "/v2(/health/(live|ready)|/repository/index"
    "|/models/[^/]+(/versions/[0-9]+)?(/(ready|config|stats|infer|generate|generate_stream))?)?"
)
_REFUSAL = "this Triton only answers inference and queries; to load or unload a model, change its repository\n"
_TYPE = "type.googleapis.com/envoy.extensions"
_CATCH_UP_SECONDS = 2.5
_UNLIMITED = 2**30
# gRPC sends an error's message in a header. If one exceeds 64 KB, nghttp2 fails every call on the connection.
_HTTP2 = {"use_oghttp2_codec": True, "override_stream_error_on_invalid_http_message": True}


@dataclass(frozen=True)
class RemoteGateways:
    """The callers of the public ports, as the reconciler sees them."""

    setup: TritonSetup
    ports: TritonPorts

    @contextlib.contextmanager
    def connected(self) -> Iterator[children.Check]:
        """Enters once the ports are open."""
        setup, ports = self.setup, self.ports
        admin = setup.workspace.folder / "admin"
        protocols = [("grpc", _ALLOWED_GRPC, ports.grpc, setup.grpc_socket)]
        if ports.http:
            protocols.append(("http", _ALLOWED_HTTP, ports.http, setup.http_socket))
        listeners = [_listener(name, allowed, ports.host, port) for name, allowed, port, _ in protocols]
        clusters = [_cluster(name, socket) for name, _, _, socket in protocols]
        command = envoy.command({"static_resources": {"listeners": listeners, "clusters": clusters}}, admin, threads=2)
        with setup.workspace.run("The proxy in front of Triton", command, {}) as proxy:
            children.wait_until(lambda: envoy.is_listening(admin), check=proxy.check)
            try:
                yield proxy.check
            finally:
                envoy.drain([admin])

    def open_service(self, service: str) -> None:
        """Nothing to do: the ports open only once every service has loaded."""

    async def catch_up(self) -> None:
        """These gateways are on other machines and cannot report to us. They read Triton's index every second."""
        await asyncio.sleep(_CATCH_UP_SECONDS)


def _listener(name: str, allowed: str, host: str, port: int) -> dict[str, Any]:
    routes = [
        {"match": {"safe_regex": {"regex": allowed}}, "route": {"cluster": name, "timeout": "0s"}},
        {"match": {"prefix": ""}, "direct_response": {"status": 403, "body": {"inline_string": _REFUSAL}}},
    ]
    router = {"@type": f"{_TYPE}.filters.http.router.v3.Router", "suppress_envoy_headers": True}
    manager = {
        "@type": f"{_TYPE}.filters.network.http_connection_manager.v3.HttpConnectionManager",
        "stat_prefix": "ingress_http",
        "generate_request_id": False,
        "path_with_escaped_slashes_action": "REJECT_REQUEST",
        "http2_protocol_options": _HTTP2,
        "stream_idle_timeout": "0s",
        "route_config": {"virtual_hosts": [{"name": name, "domains": ["*"], "routes": routes}]},
        "http_filters": [{"name": "router", "typed_config": router}],
    }
    return {
        "name": name,
        "address": {"socket_address": {"address": host, "port_value": port}},
        "enable_reuse_port": False,
        "filter_chains": [{"filters": [{"name": "http", "typed_config": manager}]}],
    }


def _cluster(name: str, socket: Path) -> dict[str, Any]:
    options = {
        "@type": f"{_TYPE}.upstreams.http.v3.HttpProtocolOptions",
        "common_http_protocol_options": {"max_response_headers_kb": 8192},
        "explicit_http_config": {"http2_protocol_options": _HTTP2} if name == "grpc" else {"http_protocol_options": {}},
    }
    endpoint = {"endpoint": {"address": {"pipe": {"path": str(socket)}}}}
    limits = dict.fromkeys(("max_connections", "max_pending_requests", "max_requests"), _UNLIMITED)
    return {
        "name": name,
        "load_assignment": {"cluster_name": name, "endpoints": [{"lb_endpoints": [endpoint]}]},
        "circuit_breakers": {"thresholds": [limits]},
        "typed_extension_protocol_options": {"envoy.extensions.upstreams.http.v3.HttpProtocolOptions": options},
    }
