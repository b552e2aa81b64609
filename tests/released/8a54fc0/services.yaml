format: 1
services:
  - name: linear
    source: ../3ac0032/exports/linear
    versions: all
    labels: {stable: 1}
    max_batch_size: 4
    concurrency: 3
    threads: 1
    group: pair
    group_weight: 2
  - name: guarded
    source: ../3ac0032/exports/linear/1/model.onnx
    token_required: true
    eas_body: onnx
    decompressor: zlib
    backend: tritongate
  - name: torch
    source: ../3ac0032/exports/linear/1/model.onnx
    eas_body: torch
    compressor: zlib
    pad_variable_length: true
    tf32: true
  - name: shop
    source: ../3ac0032/exports/shop
    default_signature: serving_default
    per_signature:
      serving_default: {batching: on}
    max_batch_size: 4
  - name: calc
    source: ../3ac0032/exports/calc
    max_batch_size: 4
