# DeepSeek V4 Flash on nodes of eight H200s with RoCE, behind an Ingress.
# From `crossfeed plan --gpu h200 --rate 10 --prompt-tokens 8000 --output-tokens 300`.
# 6 x h200: prefill 2x2 (4,096 tokens a step), decode 1x2. Simulated with autoscaling, 97.3% of requests meet the
# targets, with a p95 TTFT of 2.8 s and ITL of 26.2 ms. The policy grew to 8 GPUs.
deployment:
  model: deepseek-ai/DeepSeek-V4-Flash
  limits: {max_context: 131072}
  prefill: {groups: 2, ranks: 2, all_to_all: deepep, max_step_tokens: 4096}
  decode: {groups: 1, ranks: 2, all_to_all: deepep}
  experts: {rebalance_every: 1000}
  autoscaling:
    policy: slo
    targets: {ttft_p95: 3s, itl_p95: 0.03s}
    prefill: {min: 2, max: 4}
    decode: {min: 1, max: 2}
    switch_roles: false
  failures: {slow_link: 10000 MB/s}
  placement: {timeout: 1800s}
workers:
  max: 2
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
