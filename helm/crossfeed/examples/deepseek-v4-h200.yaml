# DeepSeek V4 Flash on nodes of eight H200s with RoCE, behind an Ingress.
# From `crossfeed plan --gpu h200 --rate 10 --prompt-tokens 8000 --output-tokens 300`.
# 8 x h200: prefill 3x2 (4,096 tokens a step), decode 1x2. Simulated with autoscaling, 100.0% of requests meet the
# targets, with a p95 TTFT of 1.1 s and ITL of 27.1 ms.
deployment:
  model: deepseek-ai/DeepSeek-V4-Flash
  limits: {max_context: 131072}
  prefill: {groups: 3, ranks: 2, all_to_all: deepep, max_step_tokens: 4096}
  decode: {groups: 1, ranks: 2, all_to_all: deepep}
  experts: {rebalance_every: 1000}
  autoscaling:
    policy: slo
    targets: {ttft_p95: 3s, itl_p95: 0.03s}
    prefill: {min: 3, max: 6}
    decode: {min: 1, max: 2}
    switch_roles: false
  failures: {slow_link: 10000 MB/s}
  placement: {timeout: 1800s}
workers:
  max: 3
  gpus: 8
  cpus: 96
  memory: 1Ti
  sharedMemory: 32Gi
  lockMemory: true
  rdma:
    resources: {rdma/roce: 1}
    networks: [roce]
  nodeSelector: {nvidia.com/gpu.product: NVIDIA-H200}
ingress: {enabled: true, host: models.example.com, tlsSecret: models-tls}
