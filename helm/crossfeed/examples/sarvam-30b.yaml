# Sarvam 30B on one pod of two H200s. No GPU is spare, so a rollout or a drain pauses it.
# From `crossfeed plan --gpu h200 --rate 15 --prompt-tokens 2000 --output-tokens 300`.
# 2 x h200: colocated 1x2. Simulated with autoscaling, 100.0% of requests meet the targets, with a p95 TTFT of 87.7 ms
# and ITL of 16.5 ms.
deployment:
  model: sarvamai/sarvam-30b
  dtype: bfloat16
  prefill: {groups: 0}
  decode: {groups: 1, ranks: 2, all_to_all: deepep}
  experts: {rebalance_every: 1000}
  autoscaling:
    policy: slo
    targets: {ttft_p95: 1s, itl_p95: 0.02s}
    decode: {min: 1, max: 2}
    max_gpus: 2
  rollout: {max_surge: 0, max_unavailable: 1}
  placement: {timeout: 1800s}
workers: {max: 1, gpus: 2, cpus: 16, memory: 128Gi, sharedMemory: 8Gi, drainSeconds: 120}
weights: {size: 300Gi}
