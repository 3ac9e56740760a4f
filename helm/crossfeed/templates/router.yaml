{{- $scheme := .Values.tls.enabled | ternary "HTTPS" "HTTP" }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "crossfeed.name" . }}
  labels: {{- include "crossfeed.labels" (list $ "router") | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "crossfeed.selector" (list $ "router") | nindent 4 }}
  ports:
    - {name: grpc, port: {{ .Values.service.grpcPort }}, targetPort: grpc, appProtocol: {{ .Values.tls.enabled | ternary "https" "kubernetes.io/h2c" }}}
    - {name: http, port: {{ .Values.service.httpPort }}, targetPort: http, appProtocol: {{ lower $scheme }}}
{{- range $stack := (include "crossfeed.stacks" . | fromJson).stacks }}
{{- if $stack.routers }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $stack.name }}-router
  labels: {{- include "crossfeed.labels" (list $ "router" $stack) | nindent 4 }}
spec:
  replicas: {{ $.Values.router.replicas }}
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
  progressDeadlineSeconds: {{ int $.Values.startupSeconds }}
  selector:
    matchLabels: {{- include "crossfeed.selector" (list $ "router" $stack) | nindent 6 }}
  template:
    metadata:
      labels: {{- include "crossfeed.selector" (list $ "router" $stack) | nindent 8 }}
      {{- with $.Values.router.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "crossfeed.controlPod" (list $ $.Values.router) | nindent 6 }}
      {{- include "crossfeed.noApiAccess" $ | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $.Values.router.drainSeconds 15 }}
      topologySpreadConstraints:
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "crossfeed.selector" (list $ "router" $stack) | nindent 14 }}
        {{- end }}
      containers:
        - name: router
          {{- include "crossfeed.container" (list $ $stack.routerImage) | nindent 10 }}
          command: [crossfeed, router]
          args:
            - --controller={{ $stack.name }}-controller.{{ $.Release.Namespace }}.svc:50052
            {{- range $.Values.router.otherReleases }}
            - --controller={{ include "crossfeed.stackName" (list . $stack.image) }}-controller.{{ $.Release.Namespace }}.svc:50052
            {{- end }}
            - --host=0.0.0.0
            - --port=50051
            - --http-port=8000
            - --drain-time={{ int $.Values.router.drainSeconds }}s
            - --log-format={{ $.Values.logFormat }}
            - --admin-key-file=/run/crossfeed/keys/admin-keys
            {{- if $.Values.auth.apiKeys }}
            - --api-key-file=/run/crossfeed/keys/api-keys
            {{- else if not $.Values.tls.clientCaSecret }}
            - --allow-unauthenticated
            {{- end }}
            {{- range $.Values.auth.allowOrigins }}
            - {{ print "--allow-origin=" . | quote }}
            {{- end }}
            {{- if $.Values.auth.sharePrefixCache }}
            - --share-prefix-cache
            {{- end }}
            {{- if $.Values.tls.enabled }}
            - --tls-cert=/run/crossfeed/tls/tls.crt
            - --tls-key=/run/crossfeed/tls/tls.key
            {{- end }}
            {{- if $.Values.tls.clientCaSecret }}
            - --tls-client-ca=/run/crossfeed/client-ca/ca.crt
            {{- end }}
          env: {{ include "crossfeed.env" (list $ $.Values.router (include "crossfeed.tokenEnv" $) (include "crossfeed.noGpuEnv" $)) }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
          {{- include "crossfeed.probes" (list $ (printf "httpGet: {path: /healthz, port: http, scheme: %s}" $scheme)) | nindent 10 }}
          readinessProbe: {httpGet: {path: /readyz, port: http, scheme: {{ $scheme }}}, periodSeconds: 2, timeoutSeconds: 2}
          # New connections go on coming until every node has dropped this pod from the Service.
          lifecycle: {preStop: {sleep: {seconds: 5}}}
          resources: {{ toJson $.Values.router.resources }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: keys, mountPath: /run/crossfeed/keys, readOnly: true}
            {{- if $.Values.tls.enabled }}
            - {name: tls, mountPath: /run/crossfeed/tls, readOnly: true}
            {{- end }}
            {{- if $.Values.tls.clientCaSecret }}
            - {name: client-ca, mountPath: /run/crossfeed/client-ca, readOnly: true}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        - name: keys
          secret:
            secretName: {{ include "crossfeed.secret" $ | quote }}
            items:
              - {key: admin-keys, path: admin-keys}
              {{- if $.Values.auth.apiKeys }}
              - {key: api-keys, path: api-keys}
              {{- end }}
        {{- if $.Values.tls.enabled }}
        - {name: tls, secret: {secretName: {{ include "crossfeed.tlsSecret" $ | quote }}}}
        {{- end }}
        {{- with $.Values.tls.clientCaSecret }}
        - {name: client-ca, secret: {secretName: {{ quote . }}, items: [{key: ca.crt, path: ca.crt}]}}
        {{- end }}
{{- end }}
{{- end }}
