# DeepSeek V3 on nodes of eight H200s with InfiniBand. Weights are on the nodes' disks.
# From `crossfeed plan --gpu h200 --rate 20 --prompt-tokens 2000 --output-tokens 300`.
# 16 x h200: prefill 1x8, decode 1x8. Simulated with autoscaling, 100.0% of requests meet the targets, with a p95 TTFT
# of 992 ms and ITL of 39.5 ms.
deployment:
  model: deepseek-ai/DeepSeek-V3
  limits: {max_context: 65536}
  prefill: {groups: 1, ranks: 8, all_to_all: deepep}
  decode: {groups: 1, ranks: 8, all_to_all: deepep}
  experts: {rebalance_every: 1000}
  autoscaling:
    policy: slo
    targets: {ttft_p95: 2s, itl_p95: 0.05s}
    prefill: {min: 1, max: 2}
    decode: {min: 1, max: 2}
  failures: {slow_link: 10000 MB/s}
  placement: {timeout: 1800s}
workers:
  max: 5
  gpus: 8
  cpus: 96
  memory: 1Ti
  sharedMemory: 32Gi
  lockMemory: true
  rdma:
    resources: {rdma/ib: 8}
  nodeSelector: {nvidia.com/gpu.product: NVIDIA-H200}
router: {replicas: 4}
weights: {storage: node, hostPath: /mnt/nvme/crossfeed}
tls: {enabled: true}
monitoring: {podMonitor: true, rules: true, dashboard: true}
