"""Envoy's config and environment for one worker, which runs the app inside Envoy through pyvoy.

The supervisor starts Envoy itself, because pyvoy's launcher cannot make it exit with its parent, and opens an
unprotected admin port.
"""

import json
import resource
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pyvoy import PyvoyServer
from pyvoy._server import get_envoy_environ

from gateway.server.settings import FOLDER_VARIABLE, WorkerSettings

MAX_CONNECTIONS = 16384

_HANDSHAKE_SECONDS = 30
_IDLE_SECONDS = 3600  # The EAS SDKs keep connections in a pool, and some treat a closed one as a failed call.
_FLUSH_SECONDS = 60
_BUFFER_BYTES = 1 << 20
_SPARE_FILES = 256
_TLS = "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3"

_TAIL = "%[89ab][0-9a-f]"  # A UTF-8 continuation byte, percent-encoded.
_UTF8_PATH = (
    "(?i)([^%]|%[0-7][0-9a-f]"
    f"|%(c[2-9a-f]|d[0-9a-f]){_TAIL}"
    f"|%(e0%[ab][0-9a-f]|ed%[89][0-9a-f]|e[1-9abcef]{_TAIL}){_TAIL}"
    f"|%(f0%[9ab][0-9a-f]|f4%8[0-9a-f]|f[1-3]{_TAIL}){_TAIL}{_TAIL})*"
)


def environment(folder: Path) -> dict[str, str]:
    """What Envoy needs beyond the usual environment."""
    return {**get_envoy_environ(), FOLDER_VARIABLE: str(folder)}


def save_tls(folder: Path, chain: str, key: str, client_authorities: str) -> None:
    """Each argument is PEM text. Running workers use what is saved for their new connections."""
    identity = {"certificate_chain": {"inline_string": chain}, "private_key": {"inline_string": key}}
    secrets = {
        "identity": {"tls_certificate": identity},
        "clients": {"validation_context": {"trusted_ca": {"inline_string": client_authorities}}},
    }
    for name, secret in secrets.items():
        draft = folder / f"tls-{name}.unsaved"
        draft.write_text(json.dumps({"resources": [{"@type": f"{_TLS}.Secret", "name": name, **secret}]}))
        draft.replace(draft.with_suffix(".json"))  # Envoy reloads a secret only when it is renamed into place.


def config(host: str, ports: Sequence[int], settings: WorkerSettings, tls: Path | None) -> dict[str, Any]:
    """Envoy's bootstrap config. `tls` is the folder that `save_tls` was given, or None to serve plain text."""
    server = PyvoyServer("gateway.server.worker:app", address=host, port=ports[0], lifespan=True)
    envoy: dict[str, Any] = server.get_envoy_config()
    envoy["overload_manager"] = _connection_cap(2 if settings.cutover else 1)
    (listener,) = envoy["static_resources"]["listeners"]
    # One listener with several addresses, since each listener would get an app of its own.
    listener["additional_addresses"] = [
        {"address": {"socket_address": {"address": host, "port_value": port}}} for port in ports[1:]
    ]
    listener["enable_reuse_port"] = settings.workers > 1
    # TCP keepalive detects peers that vanished without closing, long before the idle timeout does.
    listener["tcp_keepalive"] = {"keepalive_time": 120, "keepalive_interval": 20, "keepalive_probes": 6}
    (chain,) = listener["filter_chains"]
    if tls:
        envoy["node"] = {"id": "tritongate", "cluster": "tritongate"}  # Envoy reads no secret without one.
        chain["transport_socket"] = _tls_socket(tls, verify_clients=settings.clients_verified)
        chain["transport_socket_connect_timeout"] = f"{_HANDSHAKE_SECONDS}s"
    else:
        # The header timeout starts only at the first byte. This filter is here to time out the wait for that byte.
        inspector = {"@type": "type.googleapis.com/envoy.extensions.filters.listener.tls_inspector.v3.TlsInspector"}
        listener["listener_filters"] = [{"name": "first_byte", "typed_config": inspector}]
        listener["listener_filters_timeout"] = f"{_HANDSHAKE_SECONDS}s"
    http = chain["filters"][-1]["typed_config"]
    _refuse_undecodable_paths(http)
    http["common_http_protocol_options"] = {"idle_timeout": f"{_IDLE_SECONDS}s"}
    if age := settings.max_connection_age_ms:
        # As gRPC's own servers do, it varies the age, so that clients do not all connect anew at once.
        limits = {"max_connection_duration": f"{age / 1000:.3f}s", "max_connection_duration_jitter": {"value": 10}}
        http["common_http_protocol_options"] |= limits
        http["http1_safe_max_connection_duration"] = True  # An HTTP/1.1 connection is then closed only with a reply.
    # Envoy buffers this much of each gRPC call by itself, where the budget cannot see it.
    http["http2_protocol_options"] = {"initial_stream_window_size": _BUFFER_BYTES}
    listener["per_connection_buffer_limit_bytes"] = _BUFFER_BYTES
    # By default Envoy gives a closing connection only 1 s to take its last bytes. A longer delay would keep a caller
    # who reads to the end of the connection waiting as long, so the kernel ends one who has stopped reading instead.
    http["delayed_close_timeout"], http["stream_flush_timeout"] = "0s", f"{_FLUSH_SECONDS}s"
    unread = {"level": socket.IPPROTO_TCP, "name": socket.TCP_USER_TIMEOUT, "int_value": _FLUSH_SECONDS * 1000}
    listener["socket_options"] = [unread]
    http["stream_idle_timeout"] = "3600s"  # Each service's own deadline ends its requests.
    http["server_header_transformation"] = "APPEND_IF_ABSENT"  # An old server's reply keeps its own.
    return envoy


def _connection_cap(files_each: int) -> dict[str, Any]:
    """Envoy aborts when it runs out of file descriptors, so the cap also stays below the limit that it inherits.

    During a cut-over, each caller's connection may need another one to the old server.
    """
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    monitor = {
        "@type": "type.googleapis.com/envoy.extensions.resource_monitors.downstream_connections.v3"
        ".DownstreamConnectionsConfig",
        "max_active_downstream_connections": min(MAX_CONNECTIONS, max(files - _SPARE_FILES, files // 2) // files_each),
    }
    name = "envoy.resource_monitors.global_downstream_max_connections"
    return {"resource_monitors": [{"name": name, "typed_config": monitor}]}


def _tls_socket(folder: Path, *, verify_clients: bool) -> dict[str, Any]:
    def secret(name: str) -> dict[str, Any]:
        return {"name": name, "sds_config": {"path_config_source": {"path": str(folder / f"tls-{name}.json")}}}

    common: dict[str, Any] = {
        "tls_certificate_sds_secret_configs": [secret("identity")],
        "alpn_protocols": ["h2", "http/1.1"],
        "tls_params": {"tls_minimum_protocol_version": "TLSv1_2"},
    }
    if verify_clients:
        common["validation_context_sds_secret_config"] = secret("clients")
    context = {"common_tls_context": common, "require_client_certificate": verify_clients}
    return {"name": "envoy.transport_sockets.tls", "typed_config": {"@type": f"{_TLS}.DownstreamTlsContext", **context}}


def _refuse_undecodable_paths(http: dict[str, Any]) -> None:
    """pyvoy never answers a request whose path does not unescape to UTF-8, so Envoy must do so first."""
    invalid = {"not_rule": {"url_path": {"path": {"safe_regex": {"regex": _UTF8_PATH}}}}}
    policy = {"permissions": [invalid], "principals": [{"any": True}]}
    guard = {
        "@type": "type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBAC",
        "rules": {"action": "DENY", "policies": {"undecodable": policy}},
    }
    # The filter costs each request that it runs on a few microseconds, so only an escaped path turns it on.
    name = "envoy.filters.http.rbac"
    enabled = {"@type": "type.googleapis.com/envoy.config.route.v3.FilterConfig", "config": {}}
    http["http_filters"].insert(0, {"name": name, "typed_config": guard, "disabled": True})
    escaped = {"prefix": "", "headers": [{"name": ":path", "string_match": {"contains": "%"}}]}
    (host,) = http["route_config"]["virtual_hosts"]
    host["routes"] = [{"match": escaped, "non_forwarding_action": {}, "typed_per_filter_config": {name: enabled}}]
    denied = {"status_code_filter": {"comparison": {"value": {"default_value": 403, "runtime_key": "unset"}}}}
    text = {"inline_string": "the path is not percent-encoded UTF-8; encode it so\n"}
    http["local_reply_config"] = {"mappers": [{"filter": denied, "status_code": 400, "body": text}]}
