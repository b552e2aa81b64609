services:
  - {name: ranker, source: "s3://models/ranker/"}
cutover:
  old: https://old-host
  old_ca: old.pem
  services:
    ranker: {new_percent: 5, compare_percent: 10}
cutoverCAs:
  old.pem: |-
    -----BEGIN CERTIFICATE-----
    AAAA
    -----END CERTIFICATE-----
podMonitor: {enabled: true, interval: 20s, labels: {release: prometheus}}
build:
  env: [{name: FOR_THE_BUILD, value: one}]
triton:
  env: [{name: FOR_TRITON, value: two}]
  runtimeClassName: nvidia
  serviceAccountName: model-reader
gateway:
  env: [{name: FOR_THE_GATEWAY, value: three}]
  runtimeClassName: sandbox
  serviceAccountName: front
