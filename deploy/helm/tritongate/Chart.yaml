apiVersion: v2
name: tritongate
description: Serves EAS, TensorFlow Serving and MindSpore Serving clients from NVIDIA Triton.
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"
