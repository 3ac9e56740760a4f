# A small model on CPUs, to try the chart. Build the image from docker/cpu.Dockerfile.
deployment:
  model: ibm-granite/granite-3.1-1b-a400m-instruct
  limits: {max_context: 2048}
  cache: {max_tokens: 32768}
  prefill: {groups: 1, ranks: 1}
  decode: {groups: 1, ranks: 1}
  placement: {devices_per_rank: 2}
  failures: {slow_link: 50 MB/s}
workers:
  max: 4
  gpus: 0
  cpus: 2
  memory: 12Gi
  sharedMemory: 1Gi
router:
  resources: {requests: {cpu: 250m, memory: 512Mi}}
weights: {size: 20Gi, accessMode: ReadWriteOnce}  # which kind, k3s and block storage offer
