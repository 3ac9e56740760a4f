{{- if .Values.networkPolicy.enabled }}
# Nothing limits what goes out: Ray's autoscaler calls the API server, and weights come from the hub.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "crossfeed.name" . }}
  labels: {{- include "crossfeed.labels" (list $) | nindent 4 }}
spec:
  policyTypes: [Ingress]
  podSelector:
    matchLabels: {{- include "crossfeed.selector" (list $) | nindent 6 }}
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "crossfeed.selector" (list $) | nindent 14 }}
        {{- range .Values.networkPolicy.routersOf }}
        - podSelector:
            matchLabels: {{- include "crossfeed.selector" (list (dict "Release" (dict "Name" .)) "router") | nindent 14 }}
        {{- end }}
        {{- range .Values.networkPolicy.trusted }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "crossfeed.name" . }}-router
  labels: {{- include "crossfeed.labels" (list $ "router") | nindent 4 }}
spec:
  policyTypes: [Ingress]
  podSelector:
    matchLabels: {{- include "crossfeed.selector" (list $ "router") | nindent 6 }}
  ingress:
    - ports: [{port: grpc, protocol: TCP}, {port: http, protocol: TCP}]
      {{- with .Values.networkPolicy.clients }}
      from: {{ toJson . }}
      {{- end }}
{{- end }}
