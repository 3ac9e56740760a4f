# DeepSeek V4 Flash on nodes of eight H200s with RoCE, behind an Ingress. Each group fills one node.
deployment:
  model: deepseek-ai/DeepSeek-V4-Flash
  limits: {max_context: 131072}
  prefill: {groups: 1, ranks: 8, all_to_all: deepep}
  decode: {groups: 2, ranks: 8, all_to_all: deepep}
  placement: {timeout: 30m}  # for a new node to boot and pull the image
  failures: {slow_link: 10 GB/s}
workers:
  max: 5
  gpus: 8
  cpus: 96
  memory: 1Ti
  sharedMemory: 32Gi
  lockMemory: true
  rdma: {resources: {rdma/roce: 1}, networks: [roce]}
  nodeSelector: {nvidia.com/gpu.product: NVIDIA-H200}
ingress: {enabled: true, host: models.example.com, tlsSecret: models-tls}
