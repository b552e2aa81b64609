# NVIDIA's Triton with the backends that it lacks, and `tritongate build`. From the top of the checkout:
#   docker build -f deploy/triton.Dockerfile -t tritongate-triton:0.1.0 .

# 25.07 is the last release on CUDA 12, as TensorFlow's wheels are. It has no native TensorFlow backend, so ours serves.
ARG TRITON_RELEASE=25.07
FROM nvcr.io/nvidia/tritonserver:${TRITON_RELEASE}-py3
ARG TRITON_RELEASE
# The version in that release's native backend, so that the build checks a model with what will serve it.
ARG ONNXRUNTIME_VERSION=1.22.0
# Empty leaves out TensorFlow and its CUDA 12 libraries, which ONNX Runtime must not load on a release with CUDA 13.
ARG WITH_TENSORFLOW=yes

# NVIDIA's PYTHONPATH names a folder with NumPy 2, which would be imported instead of ours.
ENV PYTHONPATH=""

# ONNX Runtime's StringNormalizer needs the locale that the model names, or en_US.UTF-8.
# Ubuntu keeps only a package's newest version.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends locales-all python3-venv \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /source
COPY pyproject.toml constraints.txt deploy/triton-requirements.txt README.md LICENSE ./
COPY gateway gateway
COPY model_repository_tools model_repository_tools
COPY tritongate_core tritongate_core
COPY tritongate tritongate
# constraints.txt pins the versions, and with them NumPy 1: under NumPy 2, a Python backend may return empty outputs.
# Not the [onnx] extra: its onnxruntime would overwrite the files of onnxruntime-gpu.
# hadolint ignore=DL3013
RUN python3 -m venv /opt/tritongate \
    && /opt/tritongate/bin/pip install --no-cache-dir -c constraints.txt ${WITH_TENSORFLOW:+-r triton-requirements.txt} \
        '.[build,vision]' onnx "onnxruntime-gpu==${ONNXRUNTIME_VERSION}"

# Triton's Python backend finds its packages through the first Python on PATH.
ENV PATH=/opt/tritongate/bin:$PATH \
    HOME=/tmp \
    TRITONGATE_TRITON_RELEASE=${TRITON_RELEASE}
# TensorFlow 2.21 looks for every CUDA wheel's libraries but cuSOLVER's, and without those it uses no GPU.
ENV LD_LIBRARY_PATH=${LD_LIBRARY_PATH}:/opt/tritongate/lib/python3.12/site-packages/nvidia/cusolver/lib
WORKDIR /opt/tritonserver
RUN python3 -m model_repository_tools.backends.install /opt/tritonserver/backends \
    && install -d -o 1000 -g 1000 /models
COPY deploy/triton_health.py /opt/tritongate/triton_health.py

# NVIDIA's user, triton-server.
USER 1000:1000
EXPOSE 8000 8001 8002
HEALTHCHECK --interval=10s --start-period=30m CMD ["python3", "/opt/tritongate/triton_health.py"]
# NVIDIA's script checks the driver first. Arguments are added to these.
ENTRYPOINT ["/opt/nvidia/nvidia_entrypoint.sh", "tritonserver", \
    "--model-repository=/models/repository", \
    "--disable-auto-complete-config", \
    "--backend-config=python,stub-timeout-seconds=120", \
    "--exit-timeout-secs=30"]
