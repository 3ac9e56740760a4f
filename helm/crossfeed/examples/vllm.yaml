# Any model that vLLM supports, here on one GPU a group. The CUDA and ROCm images hold vLLM.
deployment:
  model: ibm-granite/granite-3.1-1b-a400m-instruct
  engine: vllm
  engine_args: {kv_cache_dtype: fp8}
  placement: {timeout: 30m}  # for a new node to boot and pull the image
  autoscaling:
    policy: target
    prefill: {min: 1, max: 2, hold: {queue_depth: 4}}
    decode: {min: 1, max: 4, hold: {kv_use: 0.7}}
workers:
  max: 8
  gpus: 1
  cpus: 8
  memory: 48Gi
  sharedMemory: 4Gi
weights: {size: 50Gi}
