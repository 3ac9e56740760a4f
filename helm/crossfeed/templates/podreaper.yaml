{{- if .Values.nodeLoss.podReaper }}
{{- $name := print (include "crossfeed.name" .) "-pod-reaper" }}
{{- $labels := include "crossfeed.labels" (list $ "pod-reaper") }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
rules: [{apiGroups: [""], resources: [pods], verbs: [list, delete]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}]
---
# One replica is enough: a ReplicaSet does replace a Terminating pod.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: 1
  selector:
    matchLabels: {{- include "crossfeed.selector" (list $ "pod-reaper") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "crossfeed.selector" (list $ "pod-reaper") | nindent 8 }}
    spec:
      {{- include "crossfeed.controlPod" (list $ .Values.head) | nindent 6 }}
      serviceAccountName: {{ $name }}
      containers:
        - name: pod-reaper
          {{- include "crossfeed.container" (list $ (include "crossfeed.routerImage" .)) | nindent 10 }}
          command: [python3, /run/crossfeed/config/pod_reaper.py]
          args: [/var/run/secrets/kubernetes.io/serviceaccount, {{ .Release.Namespace | quote }}, {{ .Release.Name | quote }}]
          env: {{- include "crossfeed.noGpuEnv" . | nindent 12 }}
          resources: {requests: {cpu: 10m, memory: 64Mi}, limits: {memory: 256Mi}}
          volumeMounts: [{name: config, mountPath: /run/crossfeed/config, readOnly: true}]
      volumes: [{name: config, configMap: {name: {{ include "crossfeed.name" . }}}}]
{{- end }}
