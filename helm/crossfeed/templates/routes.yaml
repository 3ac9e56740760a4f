{{- $name := include "crossfeed.name" . }}
{{- with .Values.ingress }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ $name }}
  labels: {{- include "crossfeed.labels" (list $ "router") | nindent 4 }}
  {{- with .annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  {{- with .className }}
  ingressClassName: {{ . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls: [{secretName: {{ .tlsSecret }}, hosts: [{{ quote .host }}]}]
  {{- end }}
  rules:
    - host: {{ required "set ingress.host" .host | quote }}
      http:
        paths:
          # Only the API: /metrics needs no key.
          - {path: /v1, pathType: Prefix, backend: {service: {name: {{ $name }}, port: {name: http}}}}
{{- end }}
{{- end }}
{{- with .Values.gateway.httpHostnames }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: {{ $name }}
  labels: {{- include "crossfeed.labels" (list $ "router") | nindent 4 }}
spec:
  parentRefs: {{ toJson $.Values.gateway.parentRefs }}
  hostnames: {{ toJson . }}
  rules:
    - matches: [{path: {type: PathPrefix, value: /v1}}]
      backendRefs: [{name: {{ $name }}, port: {{ $.Values.service.httpPort }}}]
      # No timeout: a response may stream for many minutes.
      timeouts: {request: 0s}
{{- end }}
{{- with .Values.gateway.grpcHostnames }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: GRPCRoute
metadata:
  name: {{ $name }}
  labels: {{- include "crossfeed.labels" (list $ "router") | nindent 4 }}
spec:
  parentRefs: {{ toJson $.Values.gateway.parentRefs }}
  hostnames: {{ toJson . }}
  rules:
    - backendRefs: [{name: {{ $name }}, port: {{ $.Values.service.grpcPort }}}]
{{- end }}
