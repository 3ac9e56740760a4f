{{- $name := include "crossfeed.name" . }}
{{- with .Values.ingress }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ $name }}
  labels: {{- include "crossfeed.labels" (list $ "router") | nindent 4 }}
  {{- /* By default NGINX cuts an answer that takes 60 s and refuses a body of 1 MB. The router has its own limits. */}}
  {{- $nginx := dict "proxy-read-timeout" "86400" "proxy-buffering" "off" "proxy-body-size" "0" "proxy-request-buffering" "off" }}
  {{- if $.Values.tls.enabled }}{{ $_ := set $nginx "backend-protocol" "HTTPS" }}{{ end }}
  {{- $annotations := dict }}
  {{- range $key, $value := $nginx }}{{ $_ := set $annotations (print "nginx.ingress.kubernetes.io/" $key) $value }}{{ end }}
  annotations: {{ mergeOverwrite $annotations .annotations | toJson }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls: [{secretName: {{ quote .tlsSecret }}, hosts: [{{ quote .host }}]}]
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
