{{- $name := print (include "crossfeed.name" .) "-weights" }}
{{- if eq .Values.weights.storage "node" }}
# Fetches the checkpoint onto every node that a worker could run on, without claiming a GPU.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  labels: {{- include "crossfeed.labels" (list $ "weights") | nindent 4 }}
spec:
  updateStrategy: {type: RollingUpdate, rollingUpdate: {maxUnavailable: 100%}}
  selector:
    matchLabels: {{- include "crossfeed.selector" (list $ "weights") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "crossfeed.selector" (list $ "weights") | nindent 8 }}
    spec:
      {{- $nodes := pick (include "crossfeed.onWorkerNodes" . | fromJson) "nodeSelector" "tolerations" }}
      {{- $_ := set $nodes "affinity" (pick .Values.workers.affinity "nodeAffinity") }}
      {{- if not (or $nodes.nodeSelector $nodes.affinity) }}
      {{- fail "with weights.storage: node, set workers.nodeSelector or a node affinity, or every node would fetch the weights" }}
      {{- end }}
      {{- include "crossfeed.pod" (list $ $nodes) | nindent 6 }}
      {{- include "crossfeed.noApiAccess" . | nindent 6 }}
      initContainers:
        - name: download
          {{- include "crossfeed.container" (list $ (include "crossfeed.image" .)) | nindent 10 }}
          command: [crossfeed, download]
          args:
            - {{ .Values.deployment.model | quote }}
            {{- range $key, $value := pick .Values.deployment "revision" "engine" }}
            {{- if $value }}
            - {{ printf "--%s=%s" $key $value | quote }}
            {{- end }}
            {{- end }}
            {{- if (.Values.deployment.speculation).model }}
            {{- range $key, $value := pick .Values.deployment.speculation "method" "model" "revision" }}
            {{- if $value }}
            - {{ printf "--set=speculation.%s=%s" $key $value | quote }}
            {{- end }}
            {{- end }}
            {{- end }}
          env: {{ include "crossfeed.env" (list $ .Values.workers (include "crossfeed.noGpuEnv" $) (include "crossfeed.hubEnv" $)) }}
          resources: {requests: {cpu: 100m, memory: 1Gi}, limits: {memory: 8Gi}}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: weights, mountPath: /var/cache/crossfeed}
            {{- include "crossfeed.items" .Values.volumeMounts | nindent 12 }}
      containers:
        - name: done
          {{- include "crossfeed.container" (list $ (include "crossfeed.image" .)) | nindent 10 }}
          command: [sleep, infinity]
          env: {{- include "crossfeed.noGpuEnv" . | nindent 12 }}
          resources: {requests: {cpu: 1m, memory: 16Mi}, limits: {memory: 32Mi}}
      volumes:
        {{- include "crossfeed.items" .Values.volumes | nindent 8 }}
        - {name: tmp, emptyDir: {}}
        - name: weights
          {{- include "crossfeed.weightsVolume" . | nindent 10 }}
{{- else if not .Values.weights.existingClaim }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}
  labels: {{- include "crossfeed.labels" (list $ "weights") | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [{{ .Values.weights.accessMode }}]
  resources: {requests: {storage: {{ .Values.weights.size }}}}
  {{- with .Values.weights.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
