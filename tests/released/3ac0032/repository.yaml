format: 1
services:
  - name: linear
    source: exports/linear
    versions: all
    labels: {stable: 1}
    max_batch_size: 4
  - name: guarded
    source: exports/linear/1/model.onnx
    token_required: true
    eas_body: onnx
    decompressor: zlib
    deadline_ms: 30000
    rate_limit: 1000
    max_queue: 64
  - name: shop
    source: exports/shop
    default_signature: serving_default
    per_signature:
      serving_default: {batching: on}
    max_batch_size: 4
  - name: calc
    source: exports/calc
    max_batch_size: 4
  - name: swap
    source: exports/swap
    distributed: {model: own_model, inputs: [x], outputs: [y], batch_size: 2}
