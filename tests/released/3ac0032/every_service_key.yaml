format: 1
services:
  - name: picked
    source: exports
    entry: linear
    oss_endpoint: 127.0.0.1
    versions: [1, latest]
    labels: {stable: 1, canary: 2}
    device: gpu
    tensorrt: true
    mixed_precision: true
    warmup: warmup.json
    token: [current-token, previous-token]
    deadline_ms: 2500
    rate_limit: 50
    decompressor: zstd
    eas_body: onnx
    batching: auto
    max_batch_size: 12
    batch_delay_ms: 2
    instances: 3
    max_queue: 7
  - name: shop
    source: exports/shop
    versions: latest
    signatures: [serving_default, "rank:any"]
    default_signature: "rank:any"
    tags: serve
    op_libraries: [ops.so]
    packages: [numpy]
    token_required: true
    batching: off
    per_signature:
      serving_default: {batching: on, max_batch_size: 6, batch_delay_ms: 0.5, instances: 2, max_queue: 9}
  - source: exports/linear
    batching_parameters: batching.pbtxt
    token: only-token
  - name: padded
    source: exports/swap
    distributed: {model: own_model, inputs: [x], outputs: [y], batch_size: 2}
  - name: unpadded
    source: exports/swap
    distributed: {model: own_model, inputs: [x], outputs: [y], max_batch_size: 3}
