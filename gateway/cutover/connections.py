"""The connections to the old servers.

A balancer in front of old replicas often shares connections, and not calls. If all calls used one connection, as gRPC's
would, one replica would get them all. So each of the callers' connections has a pool of its own, up to a number.
"""

import time
from collections.abc import Hashable
from urllib.parse import urlsplit

import pyqwest

from gateway.cutover.plan import OldServer

CONNECT_SECONDS = 5
_POOLS, _MAX_POOLS = 64, 512
"""For each server, and for all of them, since a pool takes some 100 KB."""
_REMEMBERED_CALLERS = 1 << 14
_UNUSED_SECONDS = 60
_IDLE_SECONDS = 1  # Below servers' usual keep-alive, because a call that meets the server's close fails.
_WINDOW_BYTES = 512 << 10  # How far a gRPC reply may run ahead of the caller who reads it.
_EVERY_HOST = "*,0.0.0.0/0,::/0"


class Connections:
    def __init__(self) -> None:
        self._pool_of_caller: dict[Hashable, int] = {}
        self._pools: dict[tuple[OldServer, bool, int], tuple[pyqwest.HTTPTransport, float]] = {}
        """Each has the time of its last use."""

    def for_caller(self, server: OldServer, address: Hashable, *, is_grpc: bool) -> pyqwest.HTTPTransport:
        if len(self._pool_of_caller) >= _REMEMBERED_CALLERS:
            self._pool_of_caller.clear()
        key = server, is_grpc, self._pool_of_caller.setdefault(address, len(self._pool_of_caller) % _POOLS)
        if len(self._pools) >= _MAX_POOLS and key not in self._pools:
            key = server, is_grpc, 0
        transport = pool[0] if (pool := self._pools.get(key)) else _new_transport(server, is_grpc=is_grpc)
        self._pools[key] = transport, time.monotonic()
        return transport

    def drop_unused(self) -> None:
        since = time.monotonic() - _UNUSED_SECONDS
        self._pools = {key: pool for key, pool in self._pools.items() if pool[1] > since}


def _new_transport(server: OldServer, *, is_grpc: bool) -> pyqwest.HTTPTransport:
    """It calls the named host alone, and leaves a reply's bytes as they are."""
    url = server.grpc_url if is_grpc else server.url
    return pyqwest.HTTPTransport(
        http_version=pyqwest.HTTPVersion.HTTP2 if is_grpc else pyqwest.HTTPVersion.HTTP1,
        http2_settings=pyqwest.HTTP2Settings(stream_window_size=_WINDOW_BYTES),
        tls_ca_cert=server.ca.encode() if server.ca else None,
        tls_include_system_certs=url.startswith("https:") and not server.ca,
        tls_cert=server.certificate.encode() if server.certificate else None,
        tls_key=server.key.encode() if server.key else None,
        use_system_dns=True,
        dns_overrides={urlsplit(server.url).hostname or "": [server.address]} if server.address else None,
        enable_dns_load_balancing=True,
        proxy=pyqwest.Proxy(url, no_proxy=_EVERY_HOST),  # The only way to make it ignore HTTP_PROXY.
        follow_redirects=False,
        connect_timeout=CONNECT_SECONDS,
        pool_idle_timeout=_UNUSED_SECONDS if is_grpc else _IDLE_SECONDS,
        pool_max_idle_per_host=1 << 10,
        enable_gzip=False,
        enable_brotli=False,
        enable_zstd=False,
        enable_otel=False,
    )
