# DeepSeek V4 Flash on nodes of eight MI300Xs. Build the image from docker/rocm.Dockerfile.
# supplementalGroups are those that own /dev/kfd and /dev/dri on your nodes: video and render.
# From `crossfeed plan --gpu mi300x --rate 8 --prompt-tokens 8000 --output-tokens 300`.
# 4 x mi300x: prefill 3x1, decode 1x1. Simulated with autoscaling, 100.0% of requests meet the targets, with a p95
# TTFT of 1.9 s and ITL of 36.9 ms.
deployment:
  model: deepseek-ai/DeepSeek-V4-Flash
  limits: {max_context: 131072}
  prefill: {groups: 3, ranks: 1}
  decode: {groups: 1, ranks: 1}
  autoscaling:
    policy: slo
    targets: {ttft_p95: 3s, itl_p95: 0.05s}
    prefill: {min: 3, max: 6}
    decode: {min: 1, max: 2}
  failures: {slow_link: 10000 MB/s}
  placement: {timeout: 1800s}
workers:
  max: 2
  gpus: 8
  gpuResource: amd.com/gpu
  cpus: 96
  memory: 1Ti
  sharedMemory: 32Gi
  lockMemory: true
  rdma:
    resources: {rdma/roce: 1}
    networks: [roce]
podSecurityContext:
  supplementalGroups: [44, 109]
