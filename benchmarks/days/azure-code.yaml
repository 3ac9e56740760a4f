# For a dense 70B model, disaggregated. An hour with these delays stands for six hours with the default five minutes.
limits: {max_context: 16384, max_step_tokens: 2048}
prefill: {groups: 3, ranks: 4, tensor_parallel: 4}
decode: {groups: 1, ranks: 4, tensor_parallel: 4}
autoscaling:
  targets: {ttft_p95: 5s, itl_p95: 100ms}
  start_time: 50s
  shrink: {after: 50s}
  max_gpus: 256
