# For DeepSeek V3 on H200s. An hour with these delays stands for six hours with the default five minutes.
limits: {max_context: 131072}
prefill: {groups: 2, ranks: 8, fp8_dispatch: true, context_parallel: 8}
decode: {groups: 1, ranks: 8, fp8_dispatch: true}
experts: {rebalance_every: 1000}
autoscaling:
  targets: {ttft_p95: 10s, itl_p95: 100ms}
  start_time: 50s
  shrink: {after: 50s}
  switch_roles: false
  max_gpus: 256
