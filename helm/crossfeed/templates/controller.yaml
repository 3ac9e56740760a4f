{{- $onNodes := eq .Values.weights.storage "node" }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "crossfeed.name" . }}
  labels: {{- include "crossfeed.labels" (list $ "controller") | nindent 4 }}
data:
  # The controller watches this file, so a change to it restarts no pod.
  deployment.yaml: | {{- include "crossfeed.deployment" . | fromJson | toYaml | nindent 4 }}
  {{- (.Files.Glob "files/*.py").AsConfig | nindent 2 }}
{{- range $stack := (include "crossfeed.stacks" . | fromJson).stacks }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $stack.name }}-controller
  labels: {{- include "crossfeed.labels" (list $ "controller" $stack) | nindent 4 }}
spec:
  selector: {{- include "crossfeed.selector" (list $ "controller" $stack) | nindent 4 }}
  ports: [{name: control, port: 50052, appProtocol: tcp}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $stack.name }}-controller
  labels: {{- include "crossfeed.labels" (list $ "controller" $stack) | nindent 4 }}
spec:
  replicas: 1
  # A second controller is refused while the first holds the lease. Routers serve without one.
  strategy: {type: Recreate}
  progressDeadlineSeconds: {{ int $.Values.startupSeconds }}
  selector:
    matchLabels: {{- include "crossfeed.selector" (list $ "controller" $stack) | nindent 6 }}
  template:
    metadata:
      labels: {{- include "crossfeed.selector" (list $ "controller" $stack) | nindent 8 }}
      annotations: {{- toYaml (merge (dict "kubectl.kubernetes.io/default-container" "controller") $.Values.controller.podAnnotations) | nindent 8 }}
    spec:
      {{- include "crossfeed.controlPod" (list $ (include "crossfeed.besideWeights" (list $ $.Values.controller) | fromJson)) | nindent 6 }}
      {{- include "crossfeed.noApiAccess" $ | nindent 6 }}
      initContainers:
        {{- if $onNodes }}
        - name: wait-for-weights
          {{- include "crossfeed.container" (list $ $stack.image) | nindent 10 }}
          command: [python3, /run/crossfeed/config/wait_for_weights.py]
          args: [/run/crossfeed/api, {{ $.Release.Namespace | quote }}, {{ include "crossfeed.name" $ }}-weights, {{ $stack.name }}]
          env: {{- include "crossfeed.noGpuEnv" $ | nindent 12 }}
          resources: {requests: {cpu: 10m, memory: 64Mi}, limits: {memory: 64Mi}}
          volumeMounts:
            - {name: config, mountPath: /run/crossfeed/config, readOnly: true}
            - {name: api, mountPath: /run/crossfeed/api, readOnly: true}
        {{- end }}
        # Only a process on a Ray node can join Ray.
        - name: ray
          restartPolicy: Always
          {{- include "crossfeed.container" (list $ $stack.image) | nindent 10 }}
          command: [crossfeed, node]
          args:
            {{- include "crossfeed.nodeFlags" $ | nindent 12 }}
            - --address={{ include "crossfeed.rayAddress" (list $ $stack) }}
            - --num-cpus=0
            - --num-gpus=0
            # /dev/shm is small here.
            - --plasma-directory=/tmp
          env: {{ include "crossfeed.env" (list $ $.Values.controller (include "crossfeed.controllerEnv" $) (include "crossfeed.noDrainEnv" $)) }}
          {{- include "crossfeed.probes" (list $ "tcpSocket: {port: 6380}") | nindent 10 }}
          resources: {requests: {cpu: 100m, memory: 512Mi}, limits: {memory: 2Gi}}
          volumeMounts: [{name: tmp, mountPath: /tmp}]
      containers:
        - name: controller
          {{- include "crossfeed.container" (list $ $stack.image) | nindent 10 }}
          command: [crossfeed, controller]
          args:
            - --file=/run/crossfeed/config/deployment.yaml
            - --watch
            - --ray-address=$(RAY_ADDRESS)
            - --host=$(POD_IP)
            - --port=50052
            - --log-format={{ $.Values.logFormat }}
            {{- if $onNodes }}
            - --no-fetch
            {{- end }}
          {{- $address := printf "- {name: RAY_ADDRESS, value: %q}" (include "crossfeed.rayAddress" (list $ $stack)) }}
          env: {{ include "crossfeed.env" (list $ $.Values.controller (include "crossfeed.controllerEnv" $) $address (include "crossfeed.hubEnv" $)) }}
          ports: [{name: control, containerPort: 50052}]
          {{- include "crossfeed.portProbes" (list $ 50052) | nindent 10 }}
          resources: {{ toJson $.Values.controller.resources }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: config, mountPath: /run/crossfeed/config, readOnly: true}
            - {name: weights, mountPath: /var/cache/crossfeed}
            {{- include "crossfeed.items" $.Values.volumeMounts | nindent 12 }}
      volumes:
        {{- include "crossfeed.items" $.Values.volumes | nindent 8 }}
        - {name: tmp, emptyDir: {}}
        - {name: config, configMap: {name: {{ include "crossfeed.name" $ }}}}
        {{- if $onNodes }}
        - {name: weights, emptyDir: {}}
        - name: api
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap: {name: kube-root-ca.crt}
        {{- else }}
        - name: weights
          {{- include "crossfeed.weightsVolume" $ | nindent 10 }}
        {{- end }}
{{- end }}
