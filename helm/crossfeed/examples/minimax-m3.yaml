# MiniMax M3 on nodes of eight H200s with InfiniBand. Each group spans two nodes.
deployment:
  model: MiniMaxAI/MiniMax-M3
  limits: {max_context: 131072}
  prefill: {groups: 1, ranks: 16, tensor_parallel: 4}
  decode: {groups: 1, ranks: 16, tensor_parallel: 4}
  placement: {timeout: 30m}  # for a new node to boot and pull the image
  failures: {slow_link: 10 GB/s}
workers:
  max: 8
  gpus: 8
  cpus: 96
  memory: 1Ti
  sharedMemory: 32Gi
  lockMemory: true
  rdma: {resources: {rdma/ib: 8}}
  nodeSelector: {nvidia.com/gpu.product: NVIDIA-H200}
weights: {size: 2Ti}
