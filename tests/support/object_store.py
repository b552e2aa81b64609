"""A real S3-compatible server, SeaweedFS, on loopback."""

import contextlib
import json
import socket
import subprocess
from dataclasses import dataclass

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.support import commands, deploy

BUCKET = "models"
_KEY, _SECRET = "test-key", "test-secret"


def environment(url):
    """Keeps a client to this endpoint and these credentials, whatever the machine's own settings are."""
    return {
        "AWS_ENDPOINT_URL_S3": url,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": "/dev/null",
        "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
        "AWS_ACCESS_KEY_ID": _KEY,
        "AWS_SECRET_ACCESS_KEY": _SECRET,
        "OSS_ENDPOINT": url,
        "OSS_ACCESS_KEY_ID": _KEY,
        "OSS_ACCESS_KEY_SECRET": _SECRET,
        "no_proxy": "127.0.0.1",
    }


@dataclass
class ObjectStore:
    url: str
    client: object
    process: subprocess.Popen

    def put(self, key, data=b"data"):
        self.client.put_object(Bucket=BUCKET, Key=key, Body=data)


@contextlib.contextmanager
def running(folder):
    identity = {"name": "test", "credentials": [{"accessKey": _KEY, "secretKey": _SECRET}], "actions": ["Admin"]}
    (folder / "identities.json").write_text(json.dumps({"identities": [identity]}))
    with contextlib.ExitStack() as held:  # All at once, so that the ports differ.
        names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        ports = {name: held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in names}
    flags = {
        **ports,
        "ip": "127.0.0.1",
        "dir": folder,
        "master.peers": "none",
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 16,
        "volume.minFreeSpace": "0",
        "filer.saveToFilerLimit": 1 << 20,
        "filer.localSocket": folder / "filer",
        "s3.localSocket": folder / "s3",
        "s3.port.iceberg": 0,
        "s3.config": folder / "identities.json",
    }
    command = [deploy.tool("weed"), "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]
    url = f"http://127.0.0.1:{ports['s3.port']}"
    config = Config(retries={"max_attempts": 0}, proxies={})
    client = boto3.client(
        "s3", "us-east-1", endpoint_url=url, aws_access_key_id=_KEY, aws_secret_access_key=_SECRET, config=config
    )
    with (folder / "log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log, cwd=folder) as process:
        store = ObjectStore(url, client, process)

        def takes_objects():
            assert process.poll() is None, (folder / "log").read_text()
            with contextlib.suppress(BotoCoreError, ClientError):
                client.create_bucket(Bucket=BUCKET)
            with contextlib.suppress(BotoCoreError, ClientError):
                store.put("first")
                return True
            return False

        try:
            commands.wait_for(takes_objects, 120)
            yield store
        finally:
            process.kill()
