# For a dense 70B model, colocated. Two hours with these delays stand for six with the default five minutes.
limits: {max_context: 16384, max_step_tokens: 2048}
prefill: {groups: 0}
decode: {groups: 4, ranks: 4, tensor_parallel: 4}
autoscaling:
  targets: {ttft_p95: 2s, itl_p95: 100ms}
  start_time: 100s
  shrink: {after: 100s}
  max_gpus: 256
