# For DeepSeek V3 or V4 on H200s. Three hours with these delays stand for six hours with the default five minutes.
limits: {max_context: 131072}
prefill: {groups: 2, ranks: 8, fp8_dispatch: true, context_parallel: 8}
decode: {groups: 1, ranks: 8, fp8_dispatch: true}
experts: {rebalance_every: 1000}
router: {max_prefill_backlog: 393216}  # about the TTFT target's work
autoscaling:
  targets: {ttft_p95: 10s, itl_p95: 100ms}
  start_time: 150s
  shrink: {after: 150s}
  switch_roles: false
  max_gpus: 256
