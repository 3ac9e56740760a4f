{{- $name := include "crossfeed.name" . }}
# KubeRay gives the head an account of its own, with what Ray's autoscaler needs.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  labels: {{- include "crossfeed.labels" (list $) | nindent 4 }}
automountServiceAccountToken: false
{{- if eq .Values.weights.storage "node" }}
---
# For the controller's wait-for-weights container, the only one that is given this account's token.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  labels: {{- include "crossfeed.labels" (list $) | nindent 4 }}
rules:
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [{{ $name }}-weights], verbs: [get]}
  {{- range (include "crossfeed.stacks" . | fromJson).stacks }}
  - {apiGroups: [ray.io], resources: [rayclusters], resourceNames: [{{ .name }}], verbs: [get]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  labels: {{- include "crossfeed.labels" (list $) | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}]
{{- end }}
