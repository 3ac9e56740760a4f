{{- /*
A generated Secret is a hook, so no revision holds it, and a rollback cannot bring back a revoked key.
It is written only if the cluster lacks it, or has it as part of a revision. A second hook deletes it on uninstall.
*/}}
{{- define "crossfeed.secretHook" }}
{{- $root := index . 0 }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ index . 1 }}
  labels: {{- include "crossfeed.labels" (list $root) | nindent 4 }}
  annotations:
    {{- if eq (index . 2) "delete" }}
    helm.sh/hook: post-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    {{- else }}
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation
    helm.sh/resource-policy: keep
    {{- end }}
{{- end }}

{{- $name := include "crossfeed.name" . }}
{{- /* `kubectl apply` of a rendered chart would take the deleting hook for an empty Secret. */}}
{{- $onCluster := lookup "v1" "Secret" .Release.Namespace "" }}
{{- if not .Values.auth.existingSecret }}
{{- $live := lookup "v1" "Secret" .Release.Namespace $name }}
{{- if not (dig "metadata" "annotations" "helm.sh/hook" "" $live) }}
---
{{- include "crossfeed.secretHook" (list $ $name "create") }}
data:
  {{- range list "api-keys" "admin-keys" "auth_token" "redis-password" }}
  {{ . }}: {{ dig "data" . "" $live | default (randAlphaNum 48 | b64enc) }}
  {{- end }}
{{- end }}
{{- if $onCluster }}
---
{{- include "crossfeed.secretHook" (list $ $name "delete") }}
{{- end }}
{{- end }}
{{- if and .Values.tls.enabled (not .Values.tls.existingSecret) }}
{{- $live := lookup "v1" "Secret" .Release.Namespace (print $name "-tls") }}
{{- if not (dig "metadata" "annotations" "helm.sh/hook" "" $live) }}
---
{{- include "crossfeed.secretHook" (list $ (print $name "-tls") "create") }}
type: kubernetes.io/tls
data:
  {{- with $live.data }}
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
{{- if $onCluster }}
---
{{- include "crossfeed.secretHook" (list $ (print $name "-tls") "delete") }}
{{- end }}
{{- end }}
