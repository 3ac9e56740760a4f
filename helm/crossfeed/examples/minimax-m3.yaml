# MiniMax M3 on nodes of eight H200s with InfiniBand.
# From `crossfeed plan --gpu h200 --rate 6 --prompt-tokens 8000 --output-tokens 300`.
# 24 x h200: prefill 2x8 (TP 2, 2,048 tokens a step), decode 1x8 (TP 4). Simulated with autoscaling, 100.0% of
# requests meet the targets, with a p95 TTFT of 1.1 s and ITL of 37.5 ms.
deployment:
  model: MiniMaxAI/MiniMax-M3
  limits: {max_context: 131072}
  prefill: {groups: 2, ranks: 8, tensor_parallel: 2, all_to_all: deepep, max_step_tokens: 2048}
  decode: {groups: 1, ranks: 8, tensor_parallel: 4, all_to_all: deepep}
  experts: {rebalance_every: 1000}
  autoscaling:
    policy: slo
    targets: {ttft_p95: 3s, itl_p95: 0.05s}
    prefill: {min: 2, max: 4}
    decode: {min: 1, max: 2}
    switch_roles: false
  failures: {slow_link: 10000 MB/s}
  placement: {timeout: 1800s}
workers:
  max: 7
  gpus: 8
  cpus: 96
  memory: 1Ti
  sharedMemory: 32Gi
  lockMemory: true
  rdma:
    resources: {rdma/ib: 8}
  nodeSelector: {nvidia.com/gpu.product: NVIDIA-H200}
weights: {size: 2Ti}
