{{- $name := include "crossfeed.name" . }}
{{- $job := printf "%s/%s" .Release.Namespace $name }}
{{- $labels := merge (include "crossfeed.labels" (list $) | fromYaml) .Values.monitoring.labels }}
{{- if .Values.monitoring.podMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "crossfeed.selector" (list $ "router") | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      path: /metrics
      interval: 15s
      {{- if .Values.tls.enabled }}
      scheme: https
      tlsConfig:
        serverName: {{ include "crossfeed.host" . }}
        ca: {secret: {name: {{ include "crossfeed.tlsSecret" . | quote }}, key: ca.crt}}
      {{- end }}
{{- end }}
{{- if .Values.monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{- toYaml $labels | nindent 4 }}
spec: {{- .Files.Get "files/rules.yaml" | replace "$job" $job | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
{{- $dashboard := .Files.Get "files/dashboard.yaml" | replace "$job" $job | fromYaml }}
{{- $source := dict "type" "prometheus" "uid" "${source}" }}
{{- $panels := list }}
{{- range $index, $panel := $dashboard.panels }}
{{- $targets := list }}
{{- range $legend, $query := $panel.queries }}
{{- $targets = append $targets (dict "refId" (print "Q" (len $targets)) "expr" $query "legendFormat" $legend) }}
{{- end }}
{{- $place := dict "w" 8 "h" 8 "x" (mod $index 3 | mul 8) "y" (div $index 3 | mul 8) }}
{{- $fields := dict "defaults" (dict "unit" $panel.unit "min" 0) "overrides" list }}
{{- $panels = append $panels (dict "id" (add1 $index) "type" "timeseries" "title" $panel.title "datasource" $source "gridPos" $place "fieldConfig" $fields "targets" $targets) }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels: {{- merge $labels (dict "grafana_dashboard" "1") | toYaml | nindent 4 }}
data:
  {{ .Release.Namespace }}-{{ $name }}.json: |
    {{- merge (dict "panels" $panels "title" (print "Crossfeed " $job) "uid" (sha256sum $job | trunc 16)) (omit $dashboard "panels") | toPrettyJson | nindent 4 }}
{{- end }}
