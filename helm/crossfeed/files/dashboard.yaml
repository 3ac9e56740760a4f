# templates/monitoring.yaml makes Grafana's JSON of this. A panel's queries are keyed by their legends.
schemaVersion: 39
refresh: 30s
time: {from: now-3h, to: now}
templating:
  list: [{name: source, label: Data source, type: datasource, query: prometheus}]
panels:
  - title: Requests
    unit: reqps
    queries:
      "{{outcome}}": sum by (outcome) (rate(crossfeed_requests_total{job="$job"}[5m]))
      refused: sum(rate(crossfeed_rejected_requests_total{job="$job"}[5m]))
  - title: Tokens per second
    unit: short
    queries:
      generated: sum(rate(crossfeed_generated_tokens_total{job="$job"}[5m]))
      prompt: sum(rate(crossfeed_prompt_tokens_total{job="$job"}[5m]))
      cached: sum(rate(crossfeed_cached_tokens_total{job="$job"}[5m]))
  - title: Groups
    unit: short
    queries:
      "{{model}} {{role}} {{state}}": max by (model, role, state) (crossfeed_groups{job="$job"}) > 0
      "{{model}} {{role}} wanted": max by (model, role) (crossfeed_wanted_groups{job="$job"})
  - title: Time to first token (TTFT)
    unit: s
    queries:
      p50: histogram_quantile(0.50, sum by (le) (rate(crossfeed_time_to_first_token_seconds_bucket{job="$job"}[5m])))
      p95: histogram_quantile(0.95, sum by (le) (rate(crossfeed_time_to_first_token_seconds_bucket{job="$job"}[5m])))
  - title: Inter-token latency (ITL)
    unit: s
    queries:
      p50: histogram_quantile(0.50, sum by (le) (rate(crossfeed_inter_token_latency_seconds_bucket{job="$job"}[5m])))
      p95: histogram_quantile(0.95, sum by (le) (rate(crossfeed_inter_token_latency_seconds_bucket{job="$job"}[5m])))
  - title: TTFT breakdown, p95
    unit: s
    queries:
      queue: histogram_quantile(0.95, sum by (le) (rate(crossfeed_queue_seconds_bucket{job="$job"}[5m])))
      prefill: histogram_quantile(0.95, sum by (le) (rate(crossfeed_prefill_seconds_bucket{job="$job"}[5m])))
      transfer: histogram_quantile(0.95, sum by (le) (rate(crossfeed_handoff_seconds_bucket{job="$job"}[5m])))
  - title: Open requests
    unit: short
    queries:
      in routers' queues: sum(crossfeed_queued_requests{job="$job"})
      "{{state}}": sum by (state) (max by (model, replica, state) (crossfeed_replica_requests{job="$job"}))
  - title: KV pages
    unit: short
    queries:
      "{{state}}": sum by (state) (max by (model, replica, state) (crossfeed_kv_pages{job="$job"}))
  - title: Failovers and preemptions per second
    unit: short
    queries:
      "failover, {{cause}}": sum by (cause) (rate(crossfeed_failovers_total{job="$job"}[5m]))
      preemption: sum(max by (model) (rate(crossfeed_preemptions_total{job="$job"}[5m])))
  - title: KV transferred
    unit: Bps
    queries:
      all links: sum(max by (model) (rate(crossfeed_kv_transfer_bytes_total{job="$job"}[5m])))
  - title: KV link speed
    unit: Bps
    queries:
      "{{model}} {{source}} to {{destination}}": max by (model, source, destination) (crossfeed_kv_link_bytes_per_second{job="$job"})
  - title: Expert load imbalance (max rank over mean)
    unit: short
    queries:
      "{{model}} {{group}}": max by (model, group) (crossfeed_expert_imbalance{job="$job"})
