# Colocated, since splitting does not pay on this trace.
limits: {max_context: 16384, max_step_tokens: 2048}
cache: {page_size: 256}
prefill: {groups: 0}
decode: {groups: 4, ranks: 4, tensor_parallel: 4}
autoscaling:
  targets: {ttft_p95: 2s, itl_p95: 100ms}
  start_time: 5m
  max_gpus: 256
