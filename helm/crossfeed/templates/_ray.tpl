{{/* Takes (list ROOT STACK). KubeRay makes this Service. */}}
{{- define "crossfeed.rayAddress" -}}
{{ (last .).name }}-head-svc.{{ (first .).Release.Namespace }}.svc:6379
{{- end }}

{{/* The raylet's port is fixed for the probes. */}}
{{- define "crossfeed.nodeFlags" -}}
- --node-ip-address=$(POD_IP)
- --node-manager-port=6380
{{- end }}

{{- define "crossfeed.nodeEnv" -}}
- name: POD_IP
  valueFrom: {fieldRef: {fieldPath: status.podIP}}
{{ include "crossfeed.tokenEnv" . }}
- {name: USER, value: crossfeed}
# Ray would start an idle process for each core, and keep gigabytes of logs.
- {name: RAY_enable_worker_prestart, value: "0"}
- {name: RAY_prestart_worker_first_driver, value: "0"}
- {name: RAY_ROTATION_MAX_BYTES, value: "20000000"}
# A head whose machine is lost closes no connection, and Ray would take up to seven minutes to notice.
- {name: RAY_grpc_client_keepalive_time_ms, value: "10000"}
- {name: RAY_grpc_client_keepalive_timeout_ms, value: "20000"}
{{- end }}

{{/* For a node that holds no ranks. */}}
{{- define "crossfeed.noDrainEnv" -}}
- {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "0"}
{{- end }}

{{/* Takes (list ROOT STACK). */}}
{{- define "crossfeed.headGroup" -}}
{{- $ := first . -}}
rayStartParams: {num-cpus: "0", num-gpus: "0"}
template:
  metadata:
    labels: {{- include "crossfeed.selector" (list $ "head" (last .)) | nindent 6 }}
    {{- with $.Values.head.podAnnotations }}
    annotations: {{ toJson . }}
    {{- end }}
  spec:
    {{- include "crossfeed.controlPod" (list $ $.Values.head) | nindent 4 }}
    containers:
      - name: ray
        {{- include "crossfeed.container" (list $ (last .).image) | nindent 8 }}
        command: [crossfeed, node]
        args:
          {{- include "crossfeed.nodeFlags" . | nindent 10 }}
          - --head
          - --port=6379
          - --num-cpus=0
          - --num-gpus=0
          - --no-monitor
          {{- if $.Values.faultTolerance.enabled }}
          - --redis-password=$(REDIS_PASSWORD)
          {{- end }}
        env: {{ include "crossfeed.env" (list $ $.Values.head (include "crossfeed.nodeEnv" $) (include "crossfeed.noGpuEnv" $) (include "crossfeed.noDrainEnv" $)) }}
        ports: [{name: gcs-server, containerPort: 6379}]
        {{- include "crossfeed.portProbes" (list $ 6379) | nindent 8 }}
        resources: {{ toJson $.Values.head.resources }}
        volumeMounts: [{name: tmp, mountPath: /tmp}]
    volumes: [{name: tmp, emptyDir: {}}]
{{- end }}

{{/* Takes (list ROOT STACK). */}}
{{- define "crossfeed.workerGroup" -}}
{{- $ := first . }}
{{- $workers := $.Values.workers }}
{{- $claims := merge (dict "memory" $workers.memory) $workers.rdma.resources }}
{{- if $workers.gpus }}{{ $_ := set $claims $workers.gpuResource $workers.gpus }}{{ end }}
{{- $annotations := deepCopy $workers.podAnnotations }}
{{- with $workers.rdma.networks }}{{ $_ := set $annotations "k8s.v1.cni.cncf.io/networks" (join "," .) }}{{ end -}}
groupName: ranks
replicas: {{ $workers.min }}
minReplicas: {{ $workers.min }}
maxReplicas: {{ $workers.max }}
# Ray's autoscaler reads these to know what a new pod would bring.
rayStartParams: {num-cpus: "{{ $workers.cpus }}", num-gpus: "{{ $workers.gpus }}"}
template:
  metadata:
    labels: {{- include "crossfeed.selector" (list $ "worker" (last .)) | nindent 6 }}
    {{- with $annotations }}
    annotations: {{ toJson . }}
    {{- end }}
  spec:
    {{- $scheduling := include "crossfeed.besideWeights" (list $ (include "crossfeed.onWorkerNodes" $ | fromJson)) | fromJson }}
    {{- include "crossfeed.pod" (list $ $scheduling) | nindent 4 }}
    {{- include "crossfeed.noApiAccess" $ | nindent 4 }}
    terminationGracePeriodSeconds: {{ add $workers.drainSeconds 30 }}
    {{- if $workers.hostNetwork }}
    hostNetwork: true
    dnsPolicy: ClusterFirstWithHostNet
    {{- end }}
    containers:
      - name: ray
        image: {{ (last .).image | quote }}
        imagePullPolicy: {{ $.Values.image.pullPolicy }}
        {{- if $workers.lockMemory }}
        # Kubernetes sets no ulimits, and IPC_LOCK reaches only a root process. For any other user, the
        # image's copy of prlimit holds SYS_RESOURCE as a file capability, and lifts the shell's limit.
        # Kubernetes turns $$$$ into $$.
        securityContext:
          allowPrivilegeEscalation: true
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL], add: [IPC_LOCK, SYS_RESOURCE]}
        command: [sh, -c, 'crossfeed-prlimit --pid $$$$ --memlock=unlimited && exec crossfeed node "$@"', sh]
        {{- else }}
        securityContext: {{ include "crossfeed.confined" $ }}
        command: [crossfeed, node]
        {{- end }}
        args:
          {{- include "crossfeed.nodeFlags" . | nindent 10 }}
          - --address={{ include "crossfeed.rayAddress" . }}
          - --num-cpus={{ $workers.cpus }}
          - --num-gpus={{ $workers.gpus }}
        env: {{ include "crossfeed.env" (list $ $workers (include "crossfeed.workerEnv" $)) }}
        ports: [{name: raylet, containerPort: 6380}]
        {{- include "crossfeed.portProbes" (list $ 6380) | nindent 8 }}
        resources:
          # No limit on cores: a throttled rank holds up its whole group.
          requests: {{ merge (dict "cpu" $workers.cpus) $claims | toJson }}
          limits: {{ toJson $claims }}
        volumeMounts:
          - {name: tmp, mountPath: /tmp}
          - {name: shared-memory, mountPath: /dev/shm}
          - {name: weights, mountPath: /var/cache/crossfeed}
          {{- include "crossfeed.items" $.Values.volumeMounts | nindent 10 }}
    volumes:
      {{- include "crossfeed.items" $.Values.volumes | nindent 6 }}
      - {name: tmp, emptyDir: {}}
      - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: {{ $workers.sharedMemory }}}}
      - name: weights
        {{- include "crossfeed.weightsVolume" $ | nindent 8 }}
{{- end }}

{{- define "crossfeed.workerEnv" -}}
{{ include "crossfeed.nodeEnv" . }}
{{ include "crossfeed.reconnectEnv" . }}
{{ include "crossfeed.hubEnv" . }}
- {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "{{ int .Values.workers.drainSeconds }}"}
# Triton, CUDA and vLLM keep their compiled kernels under the home folder.
- {name: HOME, value: /var/cache/crossfeed/kernels}
- {name: TORCHINDUCTOR_CACHE_DIR, value: /var/cache/crossfeed/kernels/inductor}
{{- end }}

{{- define "crossfeed.controllerEnv" -}}
{{ include "crossfeed.nodeEnv" . }}
{{ include "crossfeed.noGpuEnv" . }}
{{ include "crossfeed.reconnectEnv" . }}
{{- end }}

{{- define "crossfeed.reconnectEnv" -}}
{{- if .Values.faultTolerance.enabled }}
- {name: RAY_gcs_rpc_server_reconnect_timeout_s, value: "{{ int .Values.faultTolerance.reconnectSeconds }}"}
{{- end }}
{{- end }}
