"""MindSpore Serving's official client, run in an environment of its own: it needs protobuf 3.20."""

from tests.support import environments

# Its wheels stop at Python 3.9, but the client in them is pure Python.
_INSTALLS = (
    "grpcio numpy>=2 protobuf==3.20.3",
    "--no-deps --only-binary=:all: --python-version=3.9 --target={site} mindspore-serving==2.0.2",
)


def python():
    return environments.python_with("mindspore", *_INSTALLS)


def call(port, servable, method, instances, **settings):
    """Describe a call for `send`. Settings: version, tls (the arguments of SSLConfig)."""
    written = [{name: [array.dtype.name, array.tolist()] for name, array in one.items()} for one in instances]
    return {"port": port, "servable": servable, "method": method, "instances": written, **settings}


def send(*calls):
    """For each call, what `infer` returned and what `infer_async` did. An array is [dtype, nested lists]."""
    return environments.drive(python(), "mindspore_client_driver.py", calls)
