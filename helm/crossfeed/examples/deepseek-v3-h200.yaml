# DeepSeek V3 on nodes of eight H200s with InfiniBand, autoscaled, with DeepEP. Weights are on the nodes' disks.
deployment:
  model: deepseek-ai/DeepSeek-V3
  limits: {max_context: 65536}
  prefill: {groups: 1, ranks: 16, all_to_all: deepep}
  decode: {groups: 1, ranks: 16, all_to_all: deepep}
  autoscaling:
    policy: slo
    targets: {ttft_p95: 2s, itl_p95: 50ms}
    prefill: {min: 1, max: 2}
    decode: {min: 1, max: 3}
  placement: {timeout: 30m}  # for a new node to boot and pull the image
  failures: {slow_link: 10 GB/s}
workers:
  max: 12
  gpus: 8
  cpus: 96
  memory: 1Ti
  sharedMemory: 32Gi
  lockMemory: true
  rdma: {resources: {rdma/ib: 8}}
  nodeSelector: {nvidia.com/gpu.product: NVIDIA-H200}
router: {replicas: 4}
weights: {storage: node, hostPath: /mnt/nvme/crossfeed}
tls: {enabled: true}
monitoring: {podMonitor: true, rules: true, dashboard: true}
