# Every key that can go with the native engine and EAGLE-3.
version: 1
model: deepseek-ai/DeepSeek-V3
revision: main
served_names: [chat, deepseek]
engine: native
device: cuda
dtype: bfloat16
fp8_products: true
limits: {max_context: 65536, max_running: 128, max_step_tokens: 4096, memory_fraction: 0.85}
cache: {page_size: 64, max_tokens: 1000000, prefix_caching: true, dtype: fp8, host_memory: 64 GiB}
prefill:
  groups: 2
  ranks: 8
  tensor_parallel: 2
  pipeline_parallel: 1
  context_parallel: 1
  all_to_all: deepep
  fp8_dispatch: true
  two_batch_overlap: true
decode:
  groups: 3
  ranks: 16
  tensor_parallel: 4
  pipeline_parallel: 1
  context_parallel: 1
  all_to_all: mori
  fp8_dispatch: true
  two_batch_overlap: true
experts: {redundant: 32, rebalance_every: 1000}
router:
  remote_prefill: always
  local_prefill_tokens: 512
  max_prefill_backlog: 16384
  peer_pull: auto
  max_queued: 200
  max_wait: 2m
speculation: {method: eagle3, model: example/draft, revision: v2, tokens: 5, max_batch: 16, min_acceptance: 0.4}
autoscaling:
  policy: slo
  dry_run: true
  targets: {ttft_p95: 2s, itl_p95: 50ms}
  prefill: {min: 1, max: 4, hold: {queue_depth: 4, kv_use: 0.6, concurrency: 8}}
  decode: {min: 2, max: 6, hold: {queue_depth: 2, kv_use: 0.7, concurrency: 96}}
  max_gpus: 128
  switch_roles: false
  window: 90s
  start_time: 4m
  grow: {after: 10s, step: 2, every: 30s}
  shrink: {cooldown: 20m, after: 10m, step: 3, every: 1m}
  schedule:
    - {start: "08:30", end: 6pm, days: [mon, Friday], prefill: 2, decode: 4}
  timezone: Europe/Berlin
failures:
  timeout: 8000 ms
  step_timeout: 3m
  transfer_timeout: 20s
  start_timeout: 1h30m
  max_backoff: 45s
  slow_link: 10 GB/s
rollout: {max_surge: 2, max_unavailable: 1, max_failures: 3, drain_timeout: 15m}
placement: {timeout: 30m, devices_per_rank: 0.5}
