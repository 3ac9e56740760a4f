limits: {max_step_tokens: 4096}
cache: {page_size: 256}
prefill: {groups: 4, ranks: 4, tensor_parallel: 4}
decode: {groups: 2, ranks: 4, tensor_parallel: 4}
router: {max_prefill_backlog: 131072}  # about the target's 30 s of work
autoscaling:
  targets: {ttft_p95: 30s, itl_p95: 100ms}
  start_time: 5m
  max_gpus: 256
