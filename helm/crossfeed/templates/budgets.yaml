{{- $demand := include "crossfeed.demand" . | fromJson }}
{{- /* A RayCluster has no scale subresource, so its pods' budgets can only be a fixed minimum. */}}
{{- $budgets := dict "router" (dict "maxUnavailable" 1) }}
{{- with sub (divf $demand.min $demand.perWorker | ceil | max .Values.workers.min 1) 1 }}
{{- $_ := set $budgets "worker" (dict "minAvailable" .) }}
{{- end }}
{{- if not .Values.faultTolerance.enabled }}
{{- $_ := set $budgets "head" (dict "minAvailable" 1) }}
{{- end }}
{{- range $stack := (include "crossfeed.stacks" . | fromJson).stacks }}
{{- range $component, $budget := $budgets }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $stack.name }}-{{ $component }}
  labels: {{- include "crossfeed.labels" (list $ $component $stack) | nindent 4 }}
spec:
  {{- toYaml $budget | nindent 2 }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "crossfeed.selector" (list $ $component $stack) | nindent 6 }}
{{- end }}
{{- end }}
