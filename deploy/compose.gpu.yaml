# On top of compose.yaml: runs the models on every GPU of the host.
x-gpus: &gpus
  resources:
    reservations:
      devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

services:
  build:
    deploy: *gpus # Some ops have only GPU kernels, and the build runs each model.
    environment:
      TRITONGATE_DEVICE: gpu
  triton:
    deploy: *gpus
