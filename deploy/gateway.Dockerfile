# The gateway alone: no Triton, no TensorFlow, no model. From the top of the checkout:
#   docker build -f deploy/gateway.Dockerfile -t tritongate-gateway:0.1.0 .

# The listener embeds Python, so this must be a build with the shared library, as the official ones are.
FROM python:3.11-slim-bookworm AS base

FROM base AS install
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY gateway gateway
COPY model_repository_tools model_repository_tools
COPY tritongate_core tritongate_core
COPY tritongate tritongate
# constraints.txt pins the versions.
# hadolint ignore=DL3013
RUN python -m venv /opt/tritongate \
    && /opt/tritongate/bin/pip install --no-cache-dir -c constraints.txt '.[gateway]'

FROM base
COPY --from=install /opt/tritongate /opt/tritongate
ENV PATH=/opt/tritongate/bin:$PATH \
    XDG_STATE_HOME=/tmp \
    TRITONGATE_HOST=0.0.0.0 \
    TRITONGATE_PORT=8080 \
    TRITONGATE_STATUS_PORT=8081
USER 10001:10001
EXPOSE 8080 8081
HEALTHCHECK --interval=10s --start-period=60s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8081); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)"]
# Add --triton HOST:PORT.
ENTRYPOINT ["tritongate", "serve"]
