format: 1
old: http://old-host:8501
old_grpc: http://old-host:8500
old_address: 127.0.0.1
old_ca: ca.pem
services:
  linear: {new_percent: 100, compare_percent: 100, rtol: 0.001, atol: 0.01}
  shop:
    old: http://other-host:8501
    old_grpc: http://other-host:8500
    old_address: 127.0.0.1
    old_ca: ca.pem
    new_percent: 0
    compare_percent: 0
