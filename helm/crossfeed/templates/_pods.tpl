{{/* What every pod's spec has. Takes (list ROOT SETTINGS), where SETTINGS is a section such as `router`. */}}
{{- define "crossfeed.pod" -}}
{{- $ := first . -}}
enableServiceLinks: false
# The pod's first process then reaps orphans, and SIGTERM also ends a command that is still starting.
shareProcessNamespace: true
securityContext: {{ toJson $.Values.podSecurityContext }}
{{- with $.Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- range $key, $value := pick (last .) "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{/*
SETTINGS as JSON, with an early eviction from an unreachable node. Takes (list ROOT SETTINGS).
Workers keep Kubernetes' five minutes, since Ray's autoscaler deletes a worker that has really died.
*/}}
{{- define "crossfeed.evictedEarly" -}}
{{- $settings := deepCopy (last .) }}
{{- $key := "node.kubernetes.io/unreachable" }}
{{- if not (contains $key (toJson $settings.tolerations)) }}
{{- $toleration := dict "key" $key "operator" "Exists" "effect" "NoExecute" "tolerationSeconds" (first .).Values.nodeLoss.tolerationSeconds }}
{{- $_ := set $settings "tolerations" (append $settings.tolerations $toleration) }}
{{- end }}
{{- toJson $settings }}
{{- end }}

{{/* crossfeed.pod, for a pod without ranks. */}}
{{- define "crossfeed.controlPod" -}}
{{ include "crossfeed.pod" (list (first .) (include "crossfeed.evictedEarly" . | fromJson)) }}
{{- end }}

{{/* SETTINGS as JSON, for a pod that mounts the weights: a ReadWriteOnce volume attaches to one node. Takes (list ROOT SETTINGS). */}}
{{- define "crossfeed.besideWeights" -}}
{{- $ := first . }}
{{- $settings := deepCopy (last .) }}
{{- if eq $.Values.weights.accessMode "ReadWriteOnce" }}
{{- $mounting := dict "key" "app.kubernetes.io/component" "operator" "In" "values" (list "controller" "worker") }}
{{- $selector := dict "matchLabels" (include "crossfeed.selector" (list $) | fromYaml) "matchExpressions" (list $mounting) }}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- $terms := append (dig "podAffinity" $required list $settings.affinity) (dict "topologyKey" "kubernetes.io/hostname" "labelSelector" $selector) }}
{{- $_ := mergeOverwrite $settings.affinity (dict "podAffinity" (dict $required $terms)) }}
{{- end }}
{{- toJson $settings }}
{{- end }}

{{/* The items of a list, to follow the chart's own. */}}
{{- define "crossfeed.items" -}}
{{- range . }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "crossfeed.noApiAccess" -}}
serviceAccountName: {{ include "crossfeed.name" . }}
automountServiceAccountToken: false
{{- end }}

{{- define "crossfeed.confined" -}}
{"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}}
{{- end }}

{{/* Takes (list ROOT IMAGE). */}}
{{- define "crossfeed.container" -}}
image: {{ last . | quote }}
imagePullPolicy: {{ (first .).Values.image.pullPolicy }}
securityContext: {{ include "crossfeed.confined" . }}
{{- end }}

{{- define "crossfeed.tokenEnv" -}}
- name: CROSSFEED_CLUSTER_TOKEN
  valueFrom: {secretKeyRef: {name: {{ include "crossfeed.secret" . | quote }}, key: auth_token}}
{{- end }}

{{/* CUDA images ask for every GPU of the node, whatever the pod was given. */}}
{{- define "crossfeed.noGpuEnv" -}}
- {name: NVIDIA_VISIBLE_DEVICES, value: void}
- {name: HOME, value: /tmp}
{{- end }}

{{- define "crossfeed.hubEnv" -}}
- {name: HF_HOME, value: /var/cache/crossfeed/huggingface}
{{- with .Values.weights.hubTokenSecret }}
- name: HF_TOKEN
  valueFrom: {secretKeyRef: {name: {{ quote . }}, key: token}}
{{- end }}
{{- end }}

{{/*
A container's variables, as JSON. Takes (list ROOT SETTINGS OWN...), where each OWN is a YAML list of the chart's.
Server-side apply rejects a repeated name, so SETTINGS' `env` replaces the shared `env`, which replaces the chart's.
*/}}
{{- define "crossfeed.env" -}}
{{- $given := concat (first .).Values.env (index . 1).env }}
{{- $byName := dict }}
{{- range $given }}{{ $_ := set $byName .name . }}{{ end }}
{{- $env := list }}
{{- range slice . 2 | join "\n" | fromYamlArray }}
{{- if not (hasKey $byName .name) }}{{ $env = append $env . }}{{ end }}
{{- end }}
{{- /* A replacement keeps the first one's place, since $(NAME) expands only earlier variables. */}}
{{- range $given }}{{ $env = append $env (get $byName .name) }}{{ end }}
{{- uniq $env | toJson }}
{{- end }}

{{- define "crossfeed.weightsVolume" -}}
{{- if eq .Values.weights.storage "shared" -}}
persistentVolumeClaim: {claimName: {{ .Values.weights.existingClaim | default (print (include "crossfeed.name" .) "-weights") | quote }}}
{{- else -}}
hostPath: {path: {{ .Values.weights.hostPath | quote }}, type: Directory}
{{- end }}
{{- end }}

{{/* The workers' scheduling settings, as JSON. */}}
{{- define "crossfeed.onWorkerNodes" -}}
{{- $settings := deepCopy .Values.workers }}
{{- if $settings.gpus }}
{{- $_ := set $settings "tolerations" (append $settings.tolerations (dict "key" $settings.gpuResource "operator" "Exists")) }}
{{- end }}
{{- toJson $settings }}
{{- end }}

{{/* Takes (list ROOT HANDLER). KubeRay's own probes need Ray's dashboard agent, and know no start-up time. */}}
{{- define "crossfeed.probes" -}}
startupProbe: { {{- last . }}, periodSeconds: 2, timeoutSeconds: 5, failureThreshold: {{ div (first .).Values.startupSeconds 2 }}}
livenessProbe: { {{- last . }}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
{{- end }}

{{- define "crossfeed.portProbes" -}}
{{- $handler := printf "tcpSocket: {port: %d}" (last .) -}}
{{ include "crossfeed.probes" (list (first .) $handler) }}
readinessProbe: { {{- $handler }}, periodSeconds: 5, timeoutSeconds: 5}
{{- end }}
