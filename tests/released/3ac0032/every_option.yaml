format: 1
options:
  host: 127.0.0.2
  port: [8080, 8500]
  status_port: 8081
  token: [token-from-options]
  token_file: [tokens.txt]
  tls_cert: server.pem
  tls_key: server.key
  tls_client_ca: ca.pem
  workers: 2
  triton: ["127.0.0.1:8001"]
  triton_tls: true
  triton_ca: ca.pem
  triton_cert: client.pem
  triton_key: client.key
  max_body_mb: 1
  max_flight_mb: 64
  max_flight_requests: 100
  access_log: access.log
  record: live.jsonl
  record_rate: 0.5
  record_max_mb: 2
  triton_log: triton.log
  grpc_port: 8001
  http_port: 8000
  fixed: true
  all_versions: true
  signature: [serving_default]
  warmup: warmup.json
  batching_parameters: batching.pbtxt
  device: gpu
  tensorrt: true
  mixed_precision: true
  max_source_mb: 10
services:
  - source: exports/linear
