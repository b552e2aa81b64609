"""The connections to one set of Triton addresses."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Mapping
from typing import Any

import grpc
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    # A framework's error text travels as metadata, and can quote a whole input.
    ("grpc.max_metadata_size", 16 << 20),
    ("grpc.absolute_max_metadata_size", 16 << 20),
    ("grpc.lb_policy_name", "round_robin"),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.enable_channelz", 0),
    ("grpc.use_local_subchannel_pool", 1),
    # A host that vanishes closes no connection. Triton punishes pings on a quiet connection, so the link keeps
    # each one in use.
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
)
_INFER = "/inference.GRPCInferenceService/ModelInfer"


class Connection:
    """To one address, or balanced by gRPC over several. `name` is what a TLS certificate must be for."""

    def __init__(self, addresses: list[str], name: str, credentials: Any) -> None:
        target = _target(addresses)
        options = _OPTIONS if name.startswith("unix:") else (*_OPTIONS, ("grpc.default_authority", name))
        if credentials is None:
            self.channel = grpc.aio.insecure_channel(target, options)
        else:
            self.channel = grpc.aio.secure_channel(target, credentials, options)
        self.infer = self.channel.unary_unary(_INFER)
        self.stub = GRPCInferenceServiceStub(self.channel)


class Replicas:
    def __init__(self, names: Mapping[str, str], credentials: Any) -> None:
        """`names` gives, for each literal address, the HOST:PORT that it was found under."""
        self.names = names
        self.calls = 0
        """In flight. Closing a channel would cancel them."""
        first = next(iter(names.values()))
        # Large calls have connections of their own, so that small ones do not queue behind their bytes.
        self.small, self.bulk = (Connection(list(names), first, credentials) for _ in range(2))
        several = len(names) > 1
        self.each = [Connection([a], name, credentials) for a, name in names.items()] if several else [self.small]

    async def close(self) -> None:
        await asyncio.gather(*(connection.channel.close() for connection in {self.small, self.bulk, *self.each}))


async def look_up(name: str) -> list[str]:
    """The literal addresses of HOST:PORT. Raises OSError. gRPC's own resolver would not see a replica being added."""
    if name.startswith("unix:"):
        return [name]
    host, _, port = name.rpartition(":")
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except UnicodeError:
        raise OSError("not a host name") from None
    # A host with addresses of both families is one replica.
    ipv4 = {f"{address[0]}:{port}" for family, *_, address in found if family == socket.AF_INET}
    return sorted(ipv4 or {f"[{address[0]}]:{port}" for *_, address in found})


def _target(addresses: list[str]) -> str:
    if addresses[0].startswith("unix:"):
        return addresses[0]
    if not any(address.startswith("[") for address in addresses):
        return "ipv4:" + ",".join(addresses)
    return "ipv6:" + ",".join(a if a.startswith("[") else "[::ffff:" + a.replace(":", "]:") for a in addresses)
