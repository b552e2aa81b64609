#!/bin/sh
# Prints the path of a Python that Tritongate can run on: the one given, else one on PATH, else one that it installs
# into .venv-python with micromamba or uv. The Makefile runs this in the root of the checkout.
set -u

version=3.11 # The one that constraints.txt is made with.
folder=$PWD/.venv-python
needs="Python 3.11 or 3.12 with its venv module and shared library"

exec 3>&1 1>&2 # What the tools print must not get into the answer.
export XDG_CACHE_HOME="$folder/cache"

# Ends the script if this Python will do. Triton's backend exists only for these versions, and embeds libpython.
accept() {
    "$1" -c '
import ensurepip, os, sys, sysconfig, venv
library = "%s/libpython%s.so.1.0" % (sysconfig.get_config_var("LIBDIR"), sysconfig.get_python_version())
if sys.version_info[:2] not in ((3, 11), (3, 12)) or not os.path.exists(library):
    sys.exit(1)
print(sys.executable)' >&3 2>/dev/null && exit
}

fail() {
    echo "$1"
    exit 1
}

has() {
    command -v "$1" >/dev/null
}

# Debian and Ubuntu leave both pip and ensurepip out of python3. Their package of pip can be unpacked without root.
run_pip() {
    if python3 -c 'import pip' 2>/dev/null; then
        python3 -m pip "$@"
    elif python3 -m venv --clear "$folder/pip" >/dev/null 2>&1; then
        "$folder/pip/bin/python" -m pip "$@"
    elif has apt-get; then
        rm -rf "$folder/pip" && mkdir -p "$folder/pip" &&
            (cd "$folder/pip" && apt-get download python3-pip-whl && dpkg-deb --extract ./*.deb .) &&
            python3 "$(echo "$folder"/pip/usr/share/python-wheels/pip-*.whl)/pip" "$@"
    fi
}

if [ -n "${1:-}" ]; then
    accept "$1"
    fail "PYTHON=$1 is not $needs; name another, or leave PYTHON out to have one installed."
fi

for python in python3 python3.12 python3.11; do
    accept "$python"
done

if has micromamba; then
    echo "Installing Python $version into .venv-python with micromamba."
    rm -rf "$folder/conda" # An interrupted attempt leaves a folder that micromamba refuses.
    # It lists every environment in ~/.conda, so it gets another home, with the user's settings for mirrors and proxies.
    mkdir -p "$folder" && ln -sf ~/.condarc ~/.mambarc "$folder"
    HOME=$folder CONDA_PKGS_DIRS=$folder/cache/conda micromamba create --yes \
        --root-prefix "$folder/micromamba" --prefix "$folder/conda" \
        --override-channels --channel conda-forge "python=$version" >/dev/null &&
        accept "$folder/conda/bin/python"
fi

if ! has uv && has python3; then
    echo "Installing uv into .venv-python."
    export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
    run_pip install --quiet --only-binary :all: --upgrade --target "$folder/uv" uv
    PATH=$folder/uv/bin:$PATH
fi

if has uv; then
    echo "Installing Python $version into .venv-python with uv."
    export UV_PYTHON_INSTALL_DIR="$folder/standalone" UV_PYTHON_INSTALL_BIN=0
    uv python install "$version" && for python in "$UV_PYTHON_INSTALL_DIR"/*/bin/python3; do accept "$python"; done
fi

fail "Tritongate needs $needs, and none could be installed; put micromamba or uv on PATH and let it reach its \
downloads, or run: make PYTHON=/path/to/python3.12"
