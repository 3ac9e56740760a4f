# Sarvam 30B on two H200s: one prefills and one decodes. They share a pod, so KV moves over NVLink.
deployment:
  model: sarvamai/sarvam-30b
  dtype: bfloat16
  prefill: {groups: 1, ranks: 1}
  decode: {groups: 1, ranks: 1}
  placement: {timeout: 30m}  # for a new node to boot and pull the image
  rollout: {max_surge: 0, max_unavailable: 1}  # there is no spare GPU
workers:
  max: 1
  gpus: 2
  cpus: 16
  memory: 128Gi
  sharedMemory: 8Gi
  drainSeconds: 120  # no replacement can start while this pod lives
weights: {size: 300Gi}
