"""Reads the files in deploy/ with the tools that users read them with. None of those needs an engine or a cluster."""

import contextlib
import fcntl
import http.server
import json
import os
import re
import shlex
import shutil
import string
import subprocess
import tempfile
import threading
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import yaml

from tests.support import commands, corpus, environments

DEPLOY = corpus.ROOT / "deploy"
CHART = DEPLOY / "helm" / "tritongate"
MONITORING = DEPLOY / "monitoring"
_TOOLS = corpus.ROOT / ".venv-tools"
_CONDA_PACKAGES = {
    "helm": "kubernetes-helm=4.2",
    "docker-compose": "docker-compose=5.5",
    "prometheus": "prometheus=2.34",
    "weed": "seaweedfs=4.18",
}
_DEBIAN_PACKAGES = {"promtool": "prometheus"}  # conda-forge's Prometheus lacks it.


def tool(name):
    """From PATH, else from conda-forge or Debian. A machine with neither skips the test, unless it is CI."""
    if found := shutil.which(name):
        return found
    installer, install = ("micromamba", _from_conda) if name in _CONDA_PACKAGES else ("apt-get", _from_debian)
    program = _TOOLS / name / "bin" / name
    _TOOLS.mkdir(exist_ok=True)
    with (_TOOLS / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Test files may run side by side.
        if not program.exists() and shutil.which(installer):
            shutil.rmtree(_TOOLS / name, ignore_errors=True)
            install(name)
    if not program.exists():
        environments.unavailable(f"this test needs {name}; put it, or {installer}, on PATH")
    return str(program)


def _from_conda(name):
    create = ["micromamba", "create", "--quiet", "--yes", "--prefix", _TOOLS / name]
    subprocess.run([*create, "--channel", "conda-forge", _CONDA_PACKAGES[name]], check=True)


def _from_debian(name):
    """Only unpacks the package, with package lists of its own, so it needs no root and changes no system."""
    with tempfile.TemporaryDirectory(dir=_TOOLS) as folder:
        apt = ["apt-get", "-qq", "-o", f"Dir::State::Lists={folder}", "-o", f"Dir::Cache={folder}"]
        subprocess.run([*apt, "update"], check=True)
        subprocess.run([*apt, "download", _DEBIAN_PACKAGES[name]], check=True, cwd=folder)
        subprocess.run(["dpkg-deb", "--extract", *Path(folder).glob("*.deb"), f"{folder}/root"], check=True)
        Path(folder, "root/usr").rename(_TOOLS / name)


def helm(*arguments, values, status=0):
    done = subprocess.run(
        [tool("helm"), *arguments, CHART, "--values", "-"],
        input=yaml.safe_dump(values),
        capture_output=True,
        text=True,
        check=False,
        env=os.environ | {"KUBECACHEDIR": str(_TOOLS / "kube-cache")},
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


@contextlib.contextmanager
def _cluster(objects):
    """Stands in for the API server that a chart's `lookup` reads. Yields Helm's arguments for it."""
    kinds = {
        "api/v1": ["ConfigMap", "Secret", "Service"],
        "apis/apps/v1": ["Deployment"],
        "apis/policy/v1": ["PodDisruptionBudget"],
        "apis/networking.k8s.io/v1": ["NetworkPolicy"],
    }
    groups = [path.split("/")[1] for path in kinds if path.startswith("apis")]
    replies = {
        "/version": {"major": "1", "minor": "34", "gitVersion": "v1.34.0"},
        "/api": {"versions": ["v1"]},
        "/apis": {
            "groups": [{"name": one, "versions": [{"groupVersion": f"{one}/v1", "version": "v1"}]} for one in groups]
        },
    }
    for path, own in kinds.items():
        replies[f"/{path}"] = {
            "resources": [{"name": f"{one.lower()}s", "kind": one, "namespaced": True} for one in own]
        }
    for one in objects:
        replies[f"/api/v1/namespaces/default/{one['kind'].lower()}s/{one['metadata']['name']}"] = one

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            reply = replies.get(self.path.partition("?")[0])
            self.send_response(200 if reply else 404)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply or {}).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}"
            cluster = "--kubeconfig=/dev/null", f"--kube-apiserver={url}", "--namespace=default"
            yield "--dry-run=server", "--disable-openapi-validation", "--take-ownership", *cluster
        finally:
            server.shutdown()


def render(values, in_cluster=()):
    """The objects of a release named `shop`, by kind and part. `in_cluster` are ConfigMaps and Secrets that exist."""
    with _cluster(in_cluster) if in_cluster else contextlib.nullcontext(()) as arguments:
        objects = filter(None, yaml.safe_load_all(helm("template", "shop", *arguments, values=values)))
    return {(one["kind"], one["metadata"]["name"].removeprefix("shop-")): one for one in objects}


def pod(objects, part):
    return objects["Deployment", part]["spec"]["template"]["spec"]


def alert_rules():
    (group,) = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]
    return {rule["alert"]: rule for rule in group["rules"] if "alert" in rule}


def compose(*files, status=0, **variables):
    arguments = [*(f"--file={DEPLOY / file}" for file in files), "config", "--format=json"]
    output = commands.run(*arguments, command=[tool("docker-compose")], env=variables, status=status)
    return output if status else json.loads(output)


@dataclass(frozen=True)
class Image:
    instructions: list

    @staticmethod
    def named(tag):
        """From the tag that the chart and the Compose file use."""
        part = re.fullmatch(r"tritongate-(\w+):.+", tag)[1]
        text = re.sub(r"^\s*#.*\n", "", (DEPLOY / f"{part}.Dockerfile").read_text(), flags=re.MULTILINE)
        return Image([line.split(" ", 1) for line in text.replace("\\\n", "").splitlines() if line])

    def all(self, instruction):
        return [rest for name, rest in self.instructions if name == instruction]

    @property
    def entrypoint(self):
        return json.loads(self.all("ENTRYPOINT")[-1])

    @property
    def healthcheck(self):
        return json.loads(self.all("HEALTHCHECK")[-1].partition("CMD")[2])

    @property
    def environment(self):
        """With each ARG's default put in, and nothing for the base image's own variables."""
        defaults = defaultdict(str, (line.split("=", 1) for line in self.all("ARG") if "=" in line))
        lines = [string.Template(line).substitute(defaults) for line in self.all("ENV")]
        return dict(word.split("=", 1) for line in lines for word in shlex.split(line))

    @property
    def steps(self):
        return [shlex.split(step) for line in self.all("RUN") for step in line.split("&&")]
