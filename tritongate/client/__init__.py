"""A client for EAS, TensorFlow Serving and MindSpore Serving. The names below are public; the modules are not."""

from tritongate.client.client import Client
from tritongate.client.errors import (
    BadRequestError,
    ClientError,
    DeadlineError,
    InputError,
    NotFoundError,
    OverloadedError,
    ServerError,
    UnauthorizedError,
    UnavailableError,
    UnreachableError,
)
from tritongate.client.inputs import Description, Sparse, TensorInfo, pack_examples, pack_list

__all__ = [
    "BadRequestError",
    "Client",
    "ClientError",
    "DeadlineError",
    "Description",
    "InputError",
    "NotFoundError",
    "OverloadedError",
    "ServerError",
    "Sparse",
    "TensorInfo",
    "UnauthorizedError",
    "UnavailableError",
    "UnreachableError",
    "pack_examples",
    "pack_list",
]
