# For DeepSeek V4 Flash on H200s. An hour with these delays stands for six hours with the default five minutes.
limits: {max_context: 163840}
prefill: {groups: 2, ranks: 2}
decode: {groups: 1, ranks: 2}
experts: {rebalance_every: 1000}
autoscaling:
  targets: {ttft_p95: 10s, itl_p95: 50ms}
  start_time: 50s
  shrink: {after: 50s}
  max_gpus: 256
