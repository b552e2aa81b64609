# Builds the repository, then runs Triton and the gateway. docs/guides/deployment.md has the variables.
name: tritongate

x-locked: &locked
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-triton: &triton
  <<: *locked
  image: tritongate-triton:0.1.0

services:
  build:
    <<: *triton
    build: {context: .., dockerfile: deploy/triton.Dockerfile}
    entrypoint: [tritongate, build]
    command:
      - "${SOURCE:?name a model or a settings file inside the folder SOURCES}"
      - --output=/models/repository
      - --target=tritongate
    working_dir: /sources
    environment:
      TRITONGATE_DEVICE: cpu
      TMPDIR: /models # Downloads may not fit in memory.
      # For s3:// and oss:// sources. Each is taken from your shell, if it is set there.
      AWS_ACCESS_KEY_ID:
      AWS_SECRET_ACCESS_KEY:
      AWS_SESSION_TOKEN:
      AWS_DEFAULT_REGION:
      AWS_ENDPOINT_URL:
      OSS_ACCESS_KEY_ID:
      OSS_ACCESS_KEY_SECRET:
      OSS_SESSION_TOKEN:
      OSS_ENDPOINT:
    healthcheck: {disable: true}
    volumes:
      - {type: bind, source: "${SOURCES:?set it to the absolute path of the folder with your models}", target: /sources, read_only: true}
      - models:/models

  triton:
    <<: *triton
    pull_policy: never # The step above has built it.
    depends_on:
      build: {condition: service_completed_successfully, restart: true}
    volumes: ["models:/models:ro"]
    shm_size: 2g # Tensors pass through it.
    networks: [triton] # Triton checks no token, so only the gateway may reach it.
    stop_grace_period: 45s
    restart: unless-stopped

  gateway:
    <<: *locked
    image: tritongate-gateway:0.1.0
    build: {context: .., dockerfile: deploy/gateway.Dockerfile}
    depends_on:
      triton: {condition: service_started} # So that it stops first, and drains.
    command: ["--triton=triton:8001"]
    environment:
      TRITONGATE_TOKEN: "${TRITONGATE_TOKEN:?set it to the token that clients send}"
    ports: ["${LISTEN:-127.0.0.1:8080}:8080"]
    networks: [default, triton]
    stop_grace_period: 45s
    restart: unless-stopped

networks:
  triton: {internal: true}

volumes:
  models: {}
