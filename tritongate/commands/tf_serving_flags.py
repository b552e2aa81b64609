"""Lets `serve` take a `tensorflow_model_server` command line.

Each flag is honoured, or named as ignored, or refused if ignoring it would leave the server more open than it was.
"""

import dataclasses
import os
from collections.abc import Collection, Sequence
from pathlib import Path

from model_repository_tools.sources import locations
from model_repository_tools.sources.section import Section
from model_repository_tools.sources.tf_serving_flags import TfServingFlags, read_flags, split_flags
from tritongate_core.errors import UserError, shorten

HELP = """The flags of tensorflow_model_server work too, such as --model_name, --model_base_path, --model_config_file
and --rest_api_port. Those that have no effect here are named at the start."""


class _Flags(Section):
    def error(self, key: str, problem: str) -> UserError:
        return UserError(f"--{key}: {problem}")


def translate(argv: Sequence[str], own_flags: Collection[str]) -> tuple[list[str], TfServingFlags]:
    """Return the command line in our own flags, and what those cannot say."""
    rest, found = split_flags(argv, own_flags)
    if not found:
        return rest, TfServingFlags()
    from model_repository_tools.sources import tf_serving_config  # It imports NumPy, and `--help` must not.

    given = _Flags(found, Path.cwd() / "flags")  # A relative path starts from this file's folder.
    _refuse_guards(given, rest)
    ours = ["--cors"] if given.flag("rest_api_enable_cors_support") else []
    if given.flag("enable_serialization_as_tensor_content"):
        ours.append("--tensor-content")
    pairs = [pair.partition("=") for pair in (given.text("grpc_channel_arguments") or "").split(",") if pair.strip()]
    channel = {name.strip(): value.strip() for name, _, value in pairs}
    if age := channel.pop("grpc.max_connection_age_ms", None):
        ours.append(f"--max-connection-age-ms={age}")
    if (file := given.location("monitoring_config_file")) and (
        path := tf_serving_config.read_metrics_path(locations.local_file(file))
    ):
        ours.append(f"--metrics-path={path}")
    flags = read_flags(given, lambda path: locations.resolve(path, Path.cwd()))
    if (config := flags.model_config_file) and not os.path.isfile(locations.local_file(config)):
        raise given.error("model_config_file", f"there is no file {config}; check the path")
    if flags.batching_parameters_file:
        ours.append(f"--batching-parameters={flags.batching_parameters_file}")
    ignored = (f"{shorten(name, 60)} in --grpc_channel_arguments" for name in channel)
    return [*ours, *rest], dataclasses.replace(flags, ignored=(*flags.ignored, *ignored))


def _refuse_guards(given: Section, rest: Sequence[str]) -> None:
    if given.text("ssl_config_file"):
        raise UserError(
            "--ssl_config_file is not supported, and ignoring it would serve without TLS. Save its server_cert and "
            "server_key as PEM files and give them with --tls-cert and --tls-key; if it has client_verify, give its "
            "custom_ca with --tls-client-ca. TLS then covers the REST port too"
        )
    if given.flag("use_alts_credentials"):
        raise UserError(
            "--use_alts_credentials is not supported, and ignoring it would let anyone call; "
            "use mutual TLS instead, with --tls-cert, --tls-key and --tls-client-ca"
        )
    if given.has("grpc_socket_path") and "--port=0" in rest:
        raise UserError(
            "--grpc_socket_path is not supported, and with --port=0 that socket was gRPC's only way in; "
            "remove it, and choose a --port"
        )
