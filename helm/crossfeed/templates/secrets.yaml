{{- $name := include "crossfeed.name" . }}
{{- if not .Values.auth.existingSecret }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "crossfeed.labels" (list $) | nindent 4 }}
data:
  {{- range list "api-keys" "admin-keys" "auth_token" "redis-password" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 48 | b64enc) }}
  {{- end }}
{{- end }}
{{- if and .Values.tls.enabled (not .Values.tls.existingSecret) }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ $name }}-tls
  labels: {{- include "crossfeed.labels" (list $) | nindent 4 }}
data:
  {{- with (lookup "v1" "Secret" .Release.Namespace (print $name "-tls")).data }}
  {{- toYaml . | nindent 2 }}
  {{- else }}
  {{- $host := include "crossfeed.host" . }}
  {{- $authority := genCA (print $name " authority") 3650 }}
  {{- $names := list $name (print $name "." .Release.Namespace) $host (print $host ".cluster.local") "localhost" }}
  {{- $signed := genSignedCert $name (list "127.0.0.1") $names 3650 $authority }}
  ca.crt: {{ b64enc $authority.Cert }}
  tls.crt: {{ b64enc $signed.Cert }}
  tls.key: {{ b64enc $signed.Key }}
  {{- end }}
{{- end }}
