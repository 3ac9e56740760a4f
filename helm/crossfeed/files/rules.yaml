groups:
  - name: crossfeed
    rules:
      - alert: CrossfeedNotServing
        expr: absent(crossfeed_ready{job="$job"} == 1) or max by (job, model) (crossfeed_ready{job="$job"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: No router could serve a request.}
      - alert: CrossfeedRequestsFailing
        expr: >-
          sum by (job, model) (rate(crossfeed_requests_total{job="$job", outcome="error"}[5m]))
          / sum by (job, model) (rate(crossfeed_requests_total{job="$job"}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations: {summary: More than 1% of requests end in an error.}
      - alert: CrossfeedOverloaded
        expr: sum by (job, model) (rate(crossfeed_rejected_requests_total{job="$job"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: Requests are being refused for overload. Add groups.}
      - alert: CrossfeedControllerAway
        expr: min by (job, model) (crossfeed_controller_connected{job="$job"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "A router is disconnected from the controller, so it learns of no new group."}
      - alert: CrossfeedGroupsMissing
        expr: >-
          max by (job, model, role) (crossfeed_groups{job="$job", state="ready"})
          < max by (job, model, role) (crossfeed_wanted_groups{job="$job"})
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "Fewer {{ $labels.role }} groups are ready than wanted. `crossfeed status` says why."}
      - alert: CrossfeedGroupsFailing
        expr: max by (job, model) (increase(crossfeed_group_failures_total{job="$job"}[30m])) > 2
        labels: {severity: warning}
        annotations: {summary: Groups keep failing. `crossfeed status` names the ranks and their nodes.}
      - alert: CrossfeedChangeReverted
        expr: max by (job, model) (crossfeed_change_reverted{job="$job"}) == 1
        labels: {severity: warning}
        annotations: {summary: "The newest deployment's groups failed, so it was rolled back."}
      - alert: CrossfeedSlowLink
        expr: max by (job, model, source, destination) (crossfeed_kv_link_slow{job="$job"}) == 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "KV moves slowly from {{ $labels.source }} to {{ $labels.destination }}."}
      - alert: CrossfeedStraggler
        expr: max by (job, model, group, rank) (crossfeed_straggler_slowdown{job="$job"}) > 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.group }} has a straggler (rank: {{ $labels.rank }}). `crossfeed status` names its node."}
