{{- range $stack := (include "crossfeed.stacks" . | fromJson).stacks }}
{{- $workers := include "crossfeed.workerGroup" (list $ $stack) | fromYaml }}
{{- with $workers.Error }}{{ fail . }}{{ end }}
{{- $digest := toJson $workers | sha256sum }}
{{- /*
Ray's autoscaler writes into workerGroupSpecs, which can only be applied whole. Left as it stands, the list
conflicts with nobody. When it must change, it at least keeps the autoscaler's fields.
*/}}
{{- if $.Capabilities.APIVersions.Has "ray.io/v1" }}
{{- with lookup "ray.io/v1" "RayCluster" $.Release.Namespace $stack.name }}
{{- if .metadata.deletionTimestamp }}
{{- fail (printf "the RayCluster %s is still being deleted, and would take this release's with it. Try again after: kubectl -n %s wait --for=delete --timeout=10m raycluster/%s" $stack.name $.Release.Namespace $stack.name) }}
{{- end }}
{{- $live := first .spec.workerGroupSpecs }}
{{- if eq $digest (dig "metadata" "annotations" "crossfeed/workers-digest" "" .) }}
{{- $workers = $live }}
{{- else }}
{{- $_ := set $workers "replicas" ($live.replicas | max $workers.minReplicas | min $workers.maxReplicas) }}
{{- with $live.scaleStrategy }}{{ $_ := set $workers "scaleStrategy" . }}{{ end }}
{{- end }}
{{- end }}
{{- end }}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: {{ $stack.name }}
  labels: {{- include "crossfeed.labels" (list $ "ray" $stack) | nindent 4 }}
  annotations:
    # A plain `ray start` would run Ray's dashboard, which queries cloud metadata services.
    ray.io/overwrite-container-cmd: "true"
    {{- if not $.Values.faultTolerance.redis.address }}
    # After an uninstall, KubeRay would try for five minutes to clear a Redis that has gone too.
    ray.io/gcs-ft-deletion-timeout: "60"
    {{- end }}
    crossfeed/workers-digest: {{ $digest | quote }}
spec:
  rayVersion: {{ $.Chart.Annotations.rayVersion | quote }}
  upgradeStrategy: {type: None}
  authOptions: {mode: token, secretName: {{ include "crossfeed.secret" $ | quote }}}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: {{ int $.Values.workers.idleSeconds }}
    # KubeRay restarts no container of the head's pod, and replaces the pod only when Ray itself exits.
    args: ["while true; do $(KUBERAY_GEN_AUTOSCALER_START_CMD); sleep 5; done"]
    resources: {requests: {cpu: 500m, memory: 512Mi}, limits: {memory: 2Gi}}
    imagePullPolicy: {{ $.Values.image.pullPolicy }}
    securityContext: {{ include "crossfeed.confined" $ }}
    env: {{- include "crossfeed.noGpuEnv" $ | nindent 6 }}
    volumeMounts: [{name: tmp, mountPath: /tmp}]
  {{- with $.Values.faultTolerance }}
  {{- if .enabled }}
  gcsFaultToleranceOptions:
    redisAddress: {{ .redis.address | default (printf "%s-redis.%s.svc:6379" (include "crossfeed.name" $) $.Release.Namespace) | quote }}
    redisPassword:
      valueFrom: {secretKeyRef: {name: {{ include "crossfeed.secret" $ | quote }}, key: redis-password}}
  {{- end }}
  {{- end }}
  headGroupSpec: {{- include "crossfeed.headGroup" (list $ $stack) | nindent 4 }}
  workerGroupSpecs: {{- list $workers | toYaml | nindent 4 }}
{{- end }}
